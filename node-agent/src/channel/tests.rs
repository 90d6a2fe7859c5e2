//! Both ends of each kind of connection, over loopback.

use super::agents::{self, Heard, Link};
use super::testing::{Fault, PRIVATE, Relay, launch_id, listen, setup};
use super::tls::Purpose;
use super::uplink::{self, Contact, Uplink};
use super::{Keys, Secret, encode, files, receive, tunnel};
use proptest::prelude::*;
use slurm_vllm_control::files::{FileAnswer, FileRequest};
use slurm_vllm_control::messages::{FromAgent, PROTOCOL, ToAgent};
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::Listener;
use slurm_vllm_warmup::share::{self, Seeder};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

struct Supervisor {
    keys: Keys,
    address: SocketAddr,
    heard: mpsc::UnboundedReceiver<Heard>,
    task: JoinHandle<()>,
}

impl Supervisor {
    async fn start() -> Self {
        let ((listener, address), keys) = (listen().await, Keys::new(&Secret::generate()));
        let (sender, heard) = mpsc::unbounded_channel();
        let tell = move |_, node: &str, heard| {
            assert_eq!(node, "n2");
            sender.send(heard).unwrap();
        };
        let task = tokio::spawn(agents::accept(listener, keys.clone(), Arc::new(setup()), tell));
        Self { keys, address, heard, task }
    }

    async fn join(&mut self, through: SocketAddr) -> (Uplink, Link) {
        let agent = uplink::open(self.keys.clone(), "n2", &[through]).await.unwrap().unwrap();
        let Some(Heard::Joined(link)) = self.heard.recv().await else { panic!("it did not join") };
        (agent, link)
    }

    async fn message(&mut self) -> FromAgent {
        match self.heard.recv().await {
            Some(Heard::Message(message)) => message,
            other => panic!("{other:?}"),
        }
    }

    async fn ending(&mut self) -> String {
        match self.heard.recv().await {
            Some(Heard::Ended(why)) => why,
            other => panic!("{other:?}"),
        }
    }
}

async fn end_of(agent: &mut Uplink) -> Contact {
    *agent.contact.wait_for(|contact| !matches!(contact, Contact::Silent(_))).await.unwrap()
}

fn order(number: u16) -> ToAgent {
    ToAgent::Reach(vec![([127, 0, 0, 1], number).into()])
}

fn remark(number: u16) -> FromAgent {
    FromAgent::Remark(number.to_string())
}

#[tokio::test]
async fn a_session_outlives_cuts_and_resets_and_the_network_never_sees_the_environment() {
    let mut supervisor = Supervisor::start().await;
    let relay = Relay::start(supervisor.address, 2).await;
    let (mut agent, link) = supervisor.join(relay.address).await;
    assert_eq!(agent.setup.env["HF_TOKEN"], PRIVATE);
    for (round, fault) in (0..).zip([None, Some(Fault::Silence), Some(Fault::Reset), None]) {
        let numbers = round * 10..round * 10 + 10;
        fault.into_iter().for_each(|fault| relay.inflict(fault));
        for number in numbers.clone() {
            link.send(order(number));
            agent.outbox.send(remark(number)).unwrap();
        }
        for number in numbers {
            assert_eq!(agent.orders.recv().await, Some(order(number)));
            assert_eq!(supervisor.message().await, remark(number));
        }
    }
    relay.assert_saw_only_ciphertext(encode(&setup()).len());
}

#[tokio::test]
async fn an_agent_that_ends_is_reported_and_its_questions_go_unanswered() {
    let mut supervisor = Supervisor::start().await;
    let (mut agent, link) = supervisor.join(supervisor.address).await;
    let (answer, ()) = tokio::join!(link.files.ask(FileRequest::Commit, Duration::ZERO), async {
        agent.orders.recv().await;
        drop(agent);
    });
    assert_eq!(answer, None);
    assert!(supervisor.ending().await.contains("its agent"));
}

#[tokio::test]
async fn an_agent_that_does_not_come_back_after_a_reset_has_ended() {
    let mut supervisor = Supervisor::start().await;
    let relay = Relay::start(supervisor.address, 0).await;
    let (agent, _link) = supervisor.join(relay.address).await;
    relay.inflict(Fault::Reset);
    drop(agent);
    tokio::time::pause();
    assert!(supervisor.ending().await.contains("has not come back"));
}

#[tokio::test]
async fn an_agent_ends_with_its_supervisor() {
    let mut supervisor = Supervisor::start().await;
    let (mut agent, _link) = supervisor.join(supervisor.address).await;
    supervisor.task.abort();
    assert_eq!(end_of(&mut agent).await, Contact::Closed);
}

#[tokio::test]
async fn a_dismissed_agent_gets_its_last_orders() {
    let mut supervisor = Supervisor::start().await;
    let (mut agent, link) = supervisor.join(supervisor.address).await;
    link.send(order(1));
    drop(link);
    assert_eq!(end_of(&mut agent).await, Contact::Closed);
    assert_eq!(agent.orders.recv().await, Some(order(1)));
}

#[tokio::test]
async fn an_agent_that_was_dismissed_during_a_cut_ends_and_is_not_heard() {
    let mut supervisor = Supervisor::start().await;
    let relay = Relay::start(supervisor.address, 0).await;
    let (mut agent, link) = supervisor.join(relay.address).await;
    relay.inflict(Fault::Silence);
    link.send(order(1));
    agent.outbox.send(remark(1)).unwrap();
    drop(link);
    assert_eq!(end_of(&mut agent).await, Contact::Closed);
    assert_eq!(agent.orders.recv().await, None);
    assert!(supervisor.heard.is_empty());
}

#[tokio::test]
async fn the_answer_to_a_cancelled_question_does_not_reach_the_next() {
    let mut supervisor = Supervisor::start().await;
    let (mut agent, link) = supervisor.join(supervisor.address).await;
    tokio::select! {
        answer = link.files.ask(FileRequest::Commit, Duration::ZERO) => panic!("{answer:?}"),
        _ = agent.orders.recv() => {}
    }
    for is_taken in [false, true] {
        agent.outbox.send(FromAgent::Files(Ok(FileAnswer::Taken(is_taken)))).unwrap();
    }
    let answer = link.files.ask(FileRequest::Abandon, Duration::ZERO).await;
    assert_eq!(answer, Some(Ok(FileAnswer::Taken(true))));
}

#[tokio::test]
async fn an_agent_with_another_secret_fails_and_is_not_heard() {
    let (supervisor, keys) = (Supervisor::start().await, Keys::new(&Secret::generate()));
    let error = uplink::open(keys, "n2", &[supervisor.address]).await.err().unwrap();
    assert!(error.to_string().contains("is not this service"), "{error}");
    assert!(supervisor.heard.is_empty());
}

#[tokio::test]
async fn an_agent_of_another_release_is_named_and_dismissed() {
    let mut supervisor = Supervisor::start().await;
    let tcp = TcpStream::connect(supervisor.address).await.unwrap();
    let mut stream = supervisor.keys.connect(Purpose::Agent, tcp).await.unwrap();
    let hello = serde_json::json!({"protocol": PROTOCOL + 1, "node": "n2", "agent": "changed"});
    stream.write_all(&encode(&hello)).await.unwrap();
    assert!(supervisor.ending().await.contains("another release of slurm-vllm"));
    assert_eq!(receive::<String>(&mut stream).await.unwrap().unwrap(), "Dismissed");
}

#[tokio::test]
async fn a_tunnel_hides_a_prompt_and_reaches_only_a_server_that_listens() {
    let (keys, servers) = (Keys::new(&Secret::generate()), tunnel::Servers::default());
    let ((listener, agent), (server, address)) = (listen().await, listen().await);
    let (group, unknown) = (GroupId(0), GroupId(1));
    servers.add(group, Listener::Loopback(address.port()));
    tokio::spawn(tunnel::accept(listener, keys.clone(), servers));
    let relay = Relay::start(agent, 0).await;

    let mut gateway = tunnel::open(keys.clone(), relay.address, group).await.unwrap();
    let (mut engine, mut bytes) = (server.accept().await.unwrap().0, [0; PRIVATE.len()]);
    gateway.write_all(PRIVATE.as_bytes()).await.unwrap();
    engine.read_exact(&mut bytes).await.unwrap();
    engine.write_all(&std::mem::take(&mut bytes)).await.unwrap();
    gateway.read_exact(&mut bytes).await.unwrap();
    assert_eq!(bytes, PRIVATE.as_bytes());
    relay.assert_saw_only_ciphertext(2 * PRIVATE.len());
    // This is how vLLM learns that a client has gone.
    drop(gateway);
    assert_eq!(engine.read(&mut bytes).await.unwrap(), 0);

    let stranger = tunnel::open(Keys::new(&Secret::generate()), agent, group).await;
    assert_eq!(stranger.unwrap_err().kind(), ErrorKind::InvalidData);
    drop(server);
    for group in [group, unknown] {
        let refused = tunnel::open(keys.clone(), agent, group).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[tokio::test]
async fn weights_travel_encrypted_and_only_to_a_node_with_the_secret() {
    let (folder, keys) = (tempfile::tempdir().unwrap(), Keys::new(&Secret::generate()));
    let (origin, weights) = (folder.path().join("weights"), PRIVATE.repeat(200_000));
    std::fs::write(&origin, &weights).unwrap();
    let seeder = |name: &str, own_index: Option<usize>| {
        let (size, is_wanted) = (weights.len() as u64, own_index.is_none());
        let files = vec![share::File { origin: origin.clone(), name: "0".into(), size, is_wanted }];
        let (folder, patience) = (folder.path().join(name), share::PATIENCE);
        Seeder::start(share::Job { files, folder, own_index, reader_count: 1, patience }).unwrap()
    };
    let (listener, address) = listen().await;
    let _server = files::serve(listener, &keys, Arc::new(seeder("reader", Some(0))));
    let relay = Relay::start(address, 0).await;

    for (name, keys) in [("stranger", Keys::new(&Secret::generate())), ("node", keys)] {
        let node = seeder(name, None);
        let fetching = move || files::fetch(&node, &keys, &[relay.address]);
        let fetched = tokio::task::spawn_blocking(fetching).await.unwrap();
        let copy = std::fs::read_to_string(folder.path().join(name).join("0")).unwrap();
        assert_eq!((fetched.is_ok(), copy == weights), (name == "node", name == "node"));
    }
    relay.assert_saw_only_ciphertext(weights.len());
}

fn read(bytes: &[u8]) -> io::Result<Option<FromAgent>> {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(receive(&mut &bytes[..]))
}

proptest! {
    #![proptest_config(crate::host::seeded())]

    #[test]
    fn any_output_arrives_byte_for_byte(bytes: Vec<u8>) {
        let id = launch_id();
        let sent = FromAgent::Output { id, is_stderr: true, text: slurm_vllm_plan::text::from_bytes(&bytes) };
        let Some(FromAgent::Output { text, .. }) = read(&encode(&sent)).unwrap() else { panic!() };
        prop_assert_eq!(slurm_vllm_plan::text::to_bytes(&text), bytes);
    }

    #[test]
    fn a_cut_message_is_an_error_that_does_not_quote_it(cut in 1..40usize, noise: Vec<u8>) {
        let whole = encode(&FromAgent::Refused { reason: "secret-value".repeat(4), contested: false });
        let damaged = [&whole[..cut], b"\x00", &noise].concat();
        prop_assert!(!read(&damaged).unwrap_err().to_string().contains("secret"));
    }
}
