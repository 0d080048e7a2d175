use std::fs;
use std::path::Path;

use aenv_proto::volume::{Attributes, Change, GREETING, Lock, LockKind, MAX_FRAME_BYTES, Name, NewInode, OpenFile};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::inode::ROOT;
use crate::{Grant, VolumePath, Volumes};

const FILE: NewInode = NewInode { mode: libc::S_IFREG | 0o644, uid: 1000, gid: 1000 };
const WHOLE: Lock = Lock { kind: LockKind::Fcntl, exclusive: true, first: 0, last: i64::MAX as u64 };

struct Agent {
    connection: Connection,
    volume: Arc<Volume>,
    session: u64,
}

fn open(dir: &Path, clients: &[&str]) -> Arc<Volumes> {
    Volumes::open(dir, 1 << 20, clients.iter().map(|&client| client.to_owned())).unwrap()
}

fn fresh() -> (TempDir, Arc<Volumes>) {
    let dir = tempfile::tempdir().unwrap();
    let volumes = open(dir.path(), &[]);
    volumes.create("", "shared").unwrap();
    (dir, volumes)
}

fn name(text: &str) -> Name {
    Name { parent: ROOT, name: text.into() }
}

fn append(inode: u64) -> Request {
    Request::Write { inode, offset: None, sync: false, unprivileged: false }
}

impl Agent {
    /// Makes an agent that has connected but has not joined yet.
    fn arrive(volumes: &Arc<Volumes>, client: &str, writable: bool) -> Self {
        let id = volumes.find("", "shared").unwrap().id;
        let guest = volumes.admit(client, vec![Grant { volume: id.clone(), writable }]);
        Self { connection: Connection::new(guest, 0).unwrap(), volume: volumes.volume(&id).unwrap(), session: 0 }
    }

    fn new(volumes: &Arc<Volumes>, client: &str) -> Self {
        let mut agent = Self::arrive(volumes, client, true);
        agent.join(&[], &[]);
        agent
    }

    /// Returns the inodes whose locks it has lost.
    fn join(&mut self, open: &[OpenFile], locked: &[u64]) -> Vec<u64> {
        let joined = self.ask(Request::Join { open: open.into(), locked: locked.into() });
        let Reply::Joined { session, lost } = joined else { panic!("{joined:?}") };
        self.session = session;
        lost
    }

    fn call(&self, number: u64, request: Request) -> Call {
        let volume = self.volume.info().id.clone();
        Call { number, volume, mount: 0, session: self.session, closed: Vec::new(), request }
    }

    fn send(&self, number: u64, request: Request, data: &[u8]) -> Reply {
        self.connection.answer(&self.call(number, request), data).unwrap().0
    }

    fn ask(&self, request: Request) -> Reply {
        self.send(rand::random(), request, b"")
    }

    fn attributes(&self, request: Request) -> Attributes {
        let reply = self.ask(request);
        if let Reply::Attributes(attributes) = reply { attributes } else { panic!("{reply:?}") }
    }

    fn make(&self, file: &str) -> u64 {
        self.attributes(Request::Make { name: name(file), new: FILE }).inode
    }

    fn read(&self, inode: u64) -> Vec<u8> {
        let (reply, data) =
            self.connection.answer(&self.call(0, Request::Read { inode, offset: 0, count: 99 }), b"").unwrap();
        assert_eq!(reply, Reply::Done);
        data
    }

    fn close(&self, file: OpenFile) {
        let call = Call { closed: vec![file], ..self.call(0, Request::ReadLink { inode: 0 }) };
        assert_eq!(self.connection.answer(&call, b"").unwrap().0, Reply::Failed(libc::ESTALE));
    }

    fn lock(&self, inode: u64, locks: &[Lock]) -> bool {
        match self.ask(Request::SetLocks { inode, locks: locks.into() }) {
            Reply::Done => true,
            Reply::Blocked(_) => false,
            other => panic!("{other:?}"),
        }
    }

    fn end(&self) {
        self.connection
            .guest
            .volumes
            .forget(&self.connection.guest.client, std::slice::from_ref(&self.volume.info().id));
    }

    /// The volume's bytes, its data files, and the rows that are kept for clients.
    fn footprint(&self) -> (u64, usize, u64) {
        let files = fs::read_dir(self.volume.data_path(0).parent().unwrap()).unwrap().count();
        let sql =
            "SELECT (SELECT count(*) FROM replies) + (SELECT count(*) FROM locks) + (SELECT count(*) FROM orphans)";
        self.volume.with(|tree| Ok((tree.usage()?.0, files, tree.row(sql, [], |row| row.get(0))?.unwrap()))).unwrap()
    }
}

#[test]
fn a_repeated_change_is_made_once_across_a_pause_and_a_restart_but_anew_by_a_fork() {
    let (dir, volumes) = fresh();
    let inode = Agent::new(&volumes, "a").make("log");
    for data in [b"a", b"!"] {
        assert_eq!(Agent::new(&volumes, "a").send(7, append(inode), data), Reply::Done);
    }
    assert_eq!(Agent::new(&volumes, "fork").send(7, append(inode), b"f"), Reply::Done);
    drop(volumes);

    let agent = Agent::new(&open(dir.path(), &["a"]), "a");
    assert_eq!((agent.send(7, append(inode), b"!"), agent.read(inode)), (Reply::Done, b"af".to_vec()));
    let link = || Request::Link { inode, name: name("link") };
    let replies = [7, 7, 8].map(|number| agent.send(number, link(), b""));
    assert!(matches!(replies[0], Reply::Attributes(Attributes { links: 2, .. })));
    assert_eq!(replies[1..], [replies[0].clone(), Reply::Failed(libc::EEXIST)]);
}

#[test]
fn a_call_that_arrives_late_or_without_a_session_does_nothing() {
    let (_dir, volumes) = fresh();
    let first = Agent::new(&volumes, "a");
    let inode = first.make("log");
    let late = first.call(1, append(inode));
    let second = Connection::new(first.connection.guest.clone(), 0).unwrap();
    assert!(first.connection.answer(&late, b"x").is_none());

    let mut resumed = Agent::arrive(&volumes, "a", true);
    assert!(second.answer(&late, b"x").is_none());
    assert_eq!(resumed.connection.answer(&late, b"x").unwrap().0, Reply::NotJoined);
    resumed.join(&[], &[]);
    assert_eq!(resumed.read(inode), b"");
}

#[test]
fn locks_exclude_by_kind_and_range_and_outlive_the_server() {
    let (dir, volumes) = fresh();
    let (holder, shared) = (Agent::new(&volumes, "a"), Lock { exclusive: false, last: 9, ..WHOLE });
    let (inode, exclusive) = (holder.make("file"), Lock { first: 10, last: 19, ..WHOLE });
    assert!(holder.lock(inode, &[shared, exclusive]));
    drop((holder, volumes));

    let volumes = open(dir.path(), &["a"]);
    let (mut holder, other) = (Agent::arrive(&volumes, "a", true), Agent::new(&volumes, "b"));
    assert_eq!(other.ask(Request::TestLock { inode, lock: Lock { last: 0, ..WHOLE } }), Reply::Blocked(shared));
    assert!(!other.lock(inode, &[Lock { last: 10, ..shared }]));
    assert!(other.lock(inode, &[shared, Lock { first: 20, ..WHOLE }, Lock { kind: LockKind::Flock, ..WHOLE }]));
    assert!(holder.join(&[], &[inode]).is_empty());
    assert!(holder.lock(inode, &[]) && other.lock(inode, &[WHOLE]));
    let backwards = Request::SetLocks { inode, locks: vec![Lock { first: u64::MAX, ..WHOLE }] };
    assert_eq!(other.ask(backwards), Reply::Failed(libc::EINVAL));
}

#[test]
fn a_paused_holder_loses_only_the_lock_that_another_wants_and_is_told() {
    let (_dir, volumes) = fresh();
    let (holder, other) = (Agent::new(&volumes, "a"), Agent::new(&volumes, "b"));
    let (wanted, spare) = (holder.make("wanted"), holder.make("spare"));
    assert!(holder.lock(wanted, &[WHOLE]) && holder.lock(spare, &[WHOLE]));
    volumes.clients.let_grace_pass();
    assert!(!other.lock(wanted, &[WHOLE]));
    drop(holder);
    volumes.clients.let_grace_pass();
    assert!(other.lock(wanted, &[WHOLE]) && other.lock(wanted, &[]));

    assert_eq!(Agent::arrive(&volumes, "fork", true).join(&[], &[wanted, spare]), [wanted, spare]);
    let mut holder = Agent::arrive(&volumes, "a", true);
    assert_eq!(holder.join(&[], &[wanted, spare]), [wanted]);
    assert!(!other.lock(spare, &[WHOLE]));
    holder.end();
    assert!(other.lock(spare, &[WHOLE]));
}

#[test]
fn a_stopped_holder_gives_way_like_a_paused_one_and_is_told() {
    let (_dir, volumes) = fresh();
    let (mut holder, other) = (Agent::new(&volumes, "a"), Agent::new(&volumes, "b"));
    let (wanted, spare) = (holder.make("wanted"), holder.make("spare"));
    assert!(holder.lock(wanted, &[WHOLE]) && holder.lock(spare, &[WHOLE]));
    volumes.set_stopped("a", true);
    volumes.clients.let_grace_pass();
    // The grace period counts from the first stop.
    volumes.set_stopped("a", true);
    assert!(other.lock(wanted, &[WHOLE]));

    volumes.set_stopped("a", false);
    assert_eq!(holder.send(1, append(wanted), b"late"), Reply::NotJoined);
    assert_eq!(holder.join(&[], &[wanted, spare]), [wanted]);
    volumes.clients.let_grace_pass();
    assert!(!other.lock(spare, &[WHOLE]));
}

#[test]
fn a_guests_changes_are_synced_when_it_asks_and_unasked() {
    let (_dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    let inode = agent.make("file");
    agent.send(1, append(inode), b"data");
    assert_eq!((agent.ask(Request::SyncAll), agent.volume.unsynced()), (Reply::Done, (vec![], false)));

    // A link to itself cannot be opened, so its sync fails. The next `fsync` reports that, which proves that the sync
    // was tried.
    let (path, moved) = (agent.volume.data_path(inode), agent.volume.data_path(0));
    fs::rename(&path, &moved).unwrap();
    std::os::unix::fs::symlink(&path, &path).unwrap();
    agent.volume.note_written(inode);
    agent.make("other");
    while agent.volume.unsynced() != (vec![], false) {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    fs::rename(&moved, &path).unwrap();
    assert_eq!([(); 2].map(|()| agent.ask(Request::Sync { inode })), [Reply::Failed(libc::EIO), Reply::Done]);
}

#[test]
fn what_was_synced_stays_readable_when_a_files_end_is_lost() {
    let (_dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    let inode = agent.make("file");
    agent.send(1, append(inode), &[7; 200]);
    fs::write(agent.volume.data_path(inode), [7; 100]).unwrap();
    assert_eq!(agent.read(inode), [7; 99]);
    assert_eq!(agent.ask(Request::Read { inode, offset: 99, count: 2 }), Reply::Failed(libc::EIO));
}

#[test]
fn only_one_guest_at_a_time_uses_sqlites_shared_memory() {
    let (_dir, volumes) = fresh();
    let (first, second) = (Agent::new(&volumes, "a"), Agent::new(&volumes, "b"));
    let in_use = [Lock { exclusive: false, first: 128, last: 128, ..WHOLE }];
    for (file, is_shared) in [("db-shm", false), ("db", true)] {
        let inode = first.make(file);
        assert_eq!((first.lock(inode, &in_use), second.lock(inode, &in_use)), (true, is_shared));
    }
}

#[test]
fn an_open_file_outlives_its_name_until_the_last_guest_closes_it_or_ends() {
    let (dir, volumes) = fresh();
    let agents = ["closes", "is killed", "is paused"].map(|client| Agent::new(&volumes, client));
    let file = OpenFile { inode: agents[0].make("file"), handle: 1 };
    agents[0].send(1, append(file.inode), b"kept");
    agents.iter().for_each(|agent| assert_eq!(agent.attributes(Request::Open(file)).links, 1));
    agents[0].volume.remove(&VolumePath::parse("/file").unwrap()).unwrap();
    assert_eq!(agents[0].ask(Request::Link { inode: file.inode, name: name("back") }), Reply::Failed(libc::ENOENT));
    agents[0].close(file);
    agents[1].end();
    drop((agents, volumes));

    let volumes = open(dir.path(), &["is paused"]);
    let mut resumed = Agent::arrive(&volumes, "is paused", true);
    resumed.join(&[file], &[]);
    assert_eq!((resumed.read(file.inode), resumed.footprint()), (b"kept".to_vec(), (4, 1, 1)));
    resumed.close(file);
    assert_eq!(resumed.footprint(), (0, 0, 0));
}

#[test]
fn what_a_client_leaves_is_cleared_if_it_ends_while_there_is_no_server() {
    let (dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    let inode = agent.attributes(Request::Create { name: name("file"), new: FILE, flags: 0, handle: 1 }).inode;
    agent.send(1, append(inode), b"data");
    agent.lock(inode, &[WHOLE]);
    agent.ask(Request::Remove { name: name("file"), directory: false });
    assert_eq!(agent.footprint(), (4, 1, 3));
    drop((agent, volumes));
    assert_eq!(Agent::new(&open(dir.path(), &[]), "b").footprint(), (0, 0, 0));
}

/// In the sample, the client `a` has made `file` with its call 7, has locked it, and has the orphan 3 open.
#[test]
fn a_stored_database_of_format_2_opens_whole() {
    let (dir, volumes) = fresh();
    let database = dir.path().join(volumes.find("", "shared").unwrap().id).join("tree.db");
    fs::remove_file(&database).unwrap();
    rusqlite::Connection::open(database).unwrap().execute_batch(include_str!("../../samples/tree-2.sql")).unwrap();

    let volumes = open(dir.path(), &["a"]);
    let mut agent = Agent::arrive(&volumes, "a", true);
    assert!(agent.join(&[OpenFile { inode: 3, handle: 1 }], &[4]).is_empty());
    let repeated = agent.send(7, Request::Make { name: name("file"), new: FILE }, b"");
    assert_eq!(repeated, agent.ask(Request::Lookup { name: name("file"), handle: None }));
    assert_eq!(agent.attributes(Request::Open(OpenFile { inode: 3, handle: 2 })).links, 0);
    assert!(!Agent::new(&volumes, "b").lock(4, &[WHOLE]));
}

#[test]
fn a_read_only_guest_changes_nothing() {
    let (_dir, volumes) = fresh();
    let (writer, mut reader) = (Agent::new(&volumes, "a"), Agent::arrive(&volumes, "b", false));
    let inode = writer.make("file");
    writer.send(1, append(inode), b"data");
    reader.join(&[], &[]);
    for request in [
        append(inode),
        Request::Patch { inode, offset: 0, count: 1 },
        Request::Change { inode, change: Change { size: Some(0), ..Change::default() } },
        Request::Make { name: name("new"), new: FILE },
        Request::Create { name: name("file"), new: FILE, flags: libc::O_TRUNC, handle: 1 },
        Request::Link { inode, name: name("new") },
        Request::Rename { from: name("file"), to: name("new"), replace: true },
        Request::Remove { name: name("file"), directory: false },
    ] {
        assert_eq!(reader.send(2, request, b"x\x01"), Reply::Failed(libc::EROFS));
    }
    assert_eq!(reader.read(inode), b"data");
    let other = Call { volume: volumes.create("", "other").unwrap().id, ..writer.call(3, Request::Usage) };
    assert_eq!(writer.connection.answer(&other, b"").unwrap().0, Reply::Failed(libc::ESTALE));
}

#[test]
fn a_patch_writes_its_own_bytes_and_never_extends() {
    let (_dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    let inode = agent.make("file");
    agent.send(1, append(inode), b"abcde");
    assert_eq!(agent.send(2, Request::Patch { inode, offset: 1, count: 6 }, b"123456\x35"), Reply::Done);
    assert_eq!(agent.send(3, Request::Patch { inode, offset: 0, count: 6 }, b"123456"), Reply::Failed(libc::EINVAL));
    assert_eq!(agent.read(inode), b"a1c3e");
}

#[test]
fn a_create_that_loses_a_race_opens_the_winners_file_if_it_may() {
    let (_dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    let inode = agent.make("file");
    agent.send(1, append(inode), b"data");
    let create = |flags, uid| Request::Create { name: name("file"), new: NewInode { uid, ..FILE }, flags, handle: 1 };
    assert_eq!(agent.ask(create(libc::O_WRONLY | libc::O_EXCL, 1000)), Reply::Failed(libc::EEXIST));
    assert_eq!(agent.ask(create(libc::O_WRONLY | libc::O_TRUNC, 2000)), Reply::Failed(libc::ESTALE));
    assert_eq!(agent.attributes(create(libc::O_WRONLY | libc::O_APPEND, 1000)).size, 4);
    assert_eq!(agent.attributes(create(libc::O_WRONLY | libc::O_TRUNC, 1000)).size, 0);
}

#[test]
fn a_volume_is_not_deleted_while_it_is_held_or_mounted() {
    let (_dir, volumes) = fresh();
    let id = volumes.find("", "shared").unwrap().id;
    let [first, second] = [(); 2].map(|()| volumes.hold(&id).unwrap());
    drop(first);
    assert!(matches!(volumes.delete(&id, || None), Err(Error::InUse(_))));
    drop(second);
    assert!(matches!(volumes.delete(&id, || Some("sandbox".into())), Err(Error::Mounted { .. })));
    volumes.delete(&id, || None).unwrap();
    assert!(volumes.hold(&id).is_none());
}

/// Agents in existing snapshots send exactly these bytes.
#[tokio::test]
async fn the_wire_format_stays_and_an_overlong_frame_ends_the_connection() {
    let (_dir, volumes) = fresh();
    let agent = Agent::new(&volumes, "a");
    assert_eq!(agent.make("file"), 2);
    agent.connection.guest.agent.mounts[0].store(5, Ordering::Relaxed);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let server = tokio::spawn(agent.connection.guest.clone().serve(listener.accept().await.unwrap().0));

    let start = [&[9, 20], agent.volume.info().id.as_bytes(), &[0, 5, 0]].concat();
    let append = [&[30, 0, 0, 0, 2, 0, 0, 0], &start[..], &[11, 2, 0, 0, 0], b"hi"].concat();
    let read = [&[29, 0, 0, 0, 0, 0, 0, 0], &start[..], &[10, 2, 0, 99]].concat();
    let overlong = Lengths { message: 1, data: MAX_FRAME_BYTES }.to_bytes();
    stream.write_all(&[&GREETING[..], &[1], &append, &read, &overlong].concat()).await.unwrap();
    let mut replies = Vec::new();
    stream.read_to_end(&mut replies).await.unwrap();
    assert_eq!(replies[8..], *b"\x01\0\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0\0hi");
    server.await.unwrap();
}
