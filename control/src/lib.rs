//! The control plane, with no effects: events go in, actions come out, and time is an argument.
#![forbid(unsafe_code)]

pub mod ending;
pub mod feed;
pub mod files;
pub mod messages;
pub mod record;
pub mod scaling;
pub mod service;
