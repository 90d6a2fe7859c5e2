//! The gateway, the probe and the stall watch against mock servers on loopback.

mod backlog;
mod endpoint;
mod failover;
mod health;
mod limits;
mod probe;
mod proxy;
mod routing;
mod standby;
mod state;
mod support;
mod suspension;
mod tls;
mod weights;
