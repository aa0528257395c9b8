//! A user's other machines: who they are, what they hold, and which should get a request.
//!
//! Internal to Dewar: this API may change in any release.

mod discovery;
mod peer;
mod prefix_hashes;
mod secret;
mod tls;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use peer::{Hello, Lease, Peer, PeerError, ServedModel, plain_name};
pub use prefix_hashes::PrefixHashes;
pub use secret::{Secret, SecretError};

pub const HELLO_PATH: &str = "/peer/1";
pub const PREFIX_HASHES_HEADER: &str = "x-dewar-marks";
/// Names the server process that a request is meant for. After a restart, the server may hold another model.
pub const INSTANCE_HEADER: &str = "x-dewar-instance";
/// How every TLS connection begins, and no HTTP request.
pub const FIRST_BYTE: u8 = 0x16;

const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const ASK_EVERY: Duration = Duration::from_secs(2);
const ASK_STRANGERS_EVERY: Duration = Duration::from_secs(20);
/// A member that has been silent for this long is lost.
const PATIENCE: Duration = Duration::from_secs(10);
/// The time after startup by which mDNS has found the members.
const SETTLING: Duration = Duration::from_millis(2500);
const MOST_ADDRESSES: usize = 256;

fn random() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system has random numbers");
    bytes
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

enum Source {
    User,
    /// Under this name.
    Advertised(String),
    Withdrawn,
}

struct Watched {
    peer: Arc<Peer>,
    source: Source,
    ask_now: Arc<Notify>,
}

/// A peer, and its latest hello.
pub type Member = (Arc<Peer>, Hello);

pub struct Cluster {
    pub instance: String,
    pub machine: String,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    watched: Mutex<BTreeMap<String, Watched>>,
    seen: Mutex<prefix_hashes::Seen>,
    settles: Instant,
}

impl Cluster {
    /// `named` are the user's `HOST:PORT`s. It needs a runtime.
    pub fn new(secret: &Secret, machine: String, named: &[String]) -> Arc<Self> {
        let ((connector, acceptor), instance) = (tls::ends(secret), blake3::Hash::from(random()).to_string());
        let (watched, seen, settles) = (Mutex::default(), Mutex::default(), Instant::now() + SETTLING);
        let cluster = Arc::new(Self { instance, machine, connector, acceptor, watched, seen, settles });
        named.iter().for_each(|address| cluster.watch(address.clone(), None));
        cluster
    }

    /// `None` unless the other end proves the secret.
    pub async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        timeout(HANDSHAKE_TIME, self.acceptor.accept(stream)).await.ok()?.ok()
    }

    /// Waits until discovery has settled. Before that, a member may be missing only because it has not been heard yet.
    pub async fn settled(&self) {
        sleep_until(self.settles).await;
    }

    fn watch(self: &Arc<Self>, address: String, advertised_as: Option<String>) {
        let (mut all, source) = (lock(&self.watched), advertised_as.map_or(Source::User, Source::Advertised));
        if let Some(known) = all.get_mut(&address) {
            known.ask_now.notify_one();
            if !matches!(known.source, Source::User) {
                known.source = source;
            }
        } else if all.len() < MOST_ADDRESSES {
            let (peer, ask_now) = (Arc::new(Peer::new(address.clone(), self.connector.clone())), Arc::default());
            tokio::spawn(self.clone().keep_asking(peer.clone(), Arc::clone(&ask_now)));
            all.insert(address, Watched { peer, source, ask_now });
        }
    }

    fn withdraw(&self, name: &str) {
        let mut all = lock(&self.watched);
        let listed = all.values_mut().filter(|one| matches!(&one.source, Source::Advertised(known) if known == name));
        listed.for_each(|one| one.source = Source::Withdrawn);
    }

    async fn keep_asking(self: Arc<Self>, peer: Arc<Peer>, ask_now: Arc<Notify>) {
        let (mut last_heard, mut has_been_member) = (Instant::now(), false);
        loop {
            let state = peer.hello(&PrefixHashes::default()).await;
            let is_own = state.as_ref().is_ok_and(|hello| hello.instance == self.instance);
            let (error, was_member) = (state.as_ref().err().cloned(), peer.state.borrow().is_ok());
            if matches!(error, None | Some(PeerError::Unclear)) {
                last_heard = Instant::now();
            }
            let is_certain = matches!(error, None | Some(PeerError::Closed));
            if is_certain || !was_member || last_heard.elapsed() > PATIENCE {
                let _ = peer.state.send_replace(state);
            }
            // One that slept may wake at the same address, and not say so.
            has_been_member |= error.is_none() && !is_own;
            let is_named = {
                let mut all = lock(&self.watched);
                if !has_been_member && matches!(all[&peer.address].source, Source::Withdrawn) {
                    all.remove(&peer.address);
                    return;
                }
                matches!(all[&peer.address].source, Source::User)
            };
            sleep(ASK_EVERY).await;
            if is_own || !(has_been_member || is_named) && error == Some(PeerError::Stranger) {
                let _ = timeout(ASK_STRANGERS_EVERY, ask_now.notified()).await;
            }
        }
    }

    /// The members, each once even if it has several addresses.
    pub fn members(&self) -> Vec<Member> {
        let mut listed = HashSet::from([self.instance.clone()]);
        let member = |one: &Watched| Some((one.peer.clone(), one.peer.state.borrow().clone().ok()?));
        let all = lock(&self.watched);
        all.values().filter_map(member).filter(|(_, hello)| listed.insert(hello.instance.clone())).collect()
    }

    /// The addresses that are no members, with the reason.
    pub fn outsiders(&self) -> Vec<(String, PeerError)> {
        let outsider = |one: &Watched| Some((one.peer.address.clone(), one.peer.state.borrow().clone().err()?));
        lock(&self.watched).values().filter_map(outsider).collect()
    }

    /// The members that serve `name`. All serve the same model: the exact match, or else the first with that plain
    /// name.
    pub fn holders(&self, name: &str) -> Vec<Member> {
        let members = self.members();
        let called = members.iter().flat_map(|(_, hello)| hello.models()).filter(|served| served.is_called(name));
        let Some(model) =
            called.min_by_key(|served| (!served.is_exactly(name), &served.name)).map(|served| served.name.clone())
        else {
            return Vec::new();
        };
        members.into_iter().filter(|(_, hello)| hello.models().any(|served| served.name == model)).collect()
    }

    /// Cache-aware routing: sorts by the longest prefix seen, and then by load. A member that does not answer in time
    /// comes last.
    pub async fn rank(holders: Vec<Member>, model: &str, hashes: &PrefixHashes) -> Vec<Member> {
        if holders.len() < 2 {
            return holders;
        }
        let answers = join_all(holders.iter().map(|(peer, _)| peer.hello(hashes))).await;
        let with_news = |((peer, old), new): (Member, Result<Hello, _>)| match new {
            Ok(new) => (peer, new),
            Err(_) => (peer, Hello { depth: 0, load: usize::MAX, ..old }),
        };
        let mut all: Vec<_> = holders.into_iter().zip(answers).map(with_news).collect();
        all.retain(|(_, hello)| holds(hello, model));
        all.sort_by_cached_key(|(peer, hello)| {
            (Reverse(hello.depth), hello.load.max(peer.leases.load(Ordering::Relaxed)))
        });
        all
    }

    /// This machine's answer to one that asks with `hashes`.
    pub fn hello(&self, mut others: Vec<ServedModel>, load: usize, hashes: &PrefixHashes) -> Hello {
        let (depth, model) = (lock(&self.seen).depth(hashes), (!others.is_empty()).then(|| others.remove(0)));
        Hello { instance: self.instance.clone(), machine: self.machine.clone(), model, others, load, depth }
    }

    pub fn remember(&self, hashes: &PrefixHashes) {
        lock(&self.seen).add(hashes);
    }
}

fn holds(hello: &Hello, model: &str) -> bool {
    hello.models().any(|served| served.is_called(model))
}
