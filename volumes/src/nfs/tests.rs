use std::fs;
use std::io::Read;
use std::sync::atomic::{AtomicU32, Ordering};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use super::rpc::{GARBAGE_ARGUMENTS, MOUNT, NFS};
use super::xdr::{Reader, Writer};
use super::*;
use crate::inode::ROOT;
use crate::{Error, Grant, Ownership, Result, Volume, VolumePath, Volumes};

const LIMIT: u64 = 1 << 20;
const NO_CHANGE: [u32; 6] = [0; 6];
const ATTRIBUTE_BYTES: usize = 84;
const STALE: u32 = 70;

struct Client {
    connection: Connection,
    volume: Arc<Volume>,
    uid: u32,
}

fn fresh() -> (TempDir, Client) {
    let dir = tempfile::tempdir().unwrap();
    let volumes = Volumes::open(dir.path(), LIMIT, []).unwrap();
    volumes.create("", "mine").unwrap();
    (dir, Client::of(&volumes, "first", true))
}

fn path(text: &str) -> VolumePath {
    VolumePath::parse(text).unwrap()
}

fn header(program: u32, procedure: u32, uid: u32) -> Writer {
    static NUMBER: AtomicU32 = AtomicU32::new(0);
    let (mut call, number) = (Writer::default(), NUMBER.fetch_add(1, Ordering::Relaxed));
    call.words(&[number, 0, 2, program, 3, procedure, 1, 20, 0, 0, uid, uid, 0, 0, 0]);
    call
}

impl Client {
    fn of(volumes: &Arc<Volumes>, name: &str, writable: bool) -> Self {
        let id = volumes.find("", "mine").unwrap().id;
        let guest = volumes.admit(name, vec![Grant { volume: id.clone(), writable }]);
        Self { volume: volumes.volume(&id).unwrap(), connection: Connection::new(guest), uid: 0 }
    }

    fn inode(&self, at: &str) -> crate::Inode {
        self.volume.stat(&path(at)).unwrap().inode
    }

    fn begin(&self, procedure: u32, at: &str) -> Writer {
        let mut call = header(NFS, procedure, self.uid);
        call.handle(&self.volume, self.inode(at).number);
        call
    }

    /// The procedure's status, and what follows it.
    fn send(&self, call: &Writer) -> (u32, Vec<u8>) {
        let reply = self.connection.answer(&call.0).unwrap();
        let mut reply = Reader(&reply[24..]);
        assert_eq!(reply.u32().unwrap(), 0);
        (reply.u32().unwrap(), reply.0.to_vec())
    }

    fn create(&self, directory: &str, name: &str) -> u32 {
        self.send(self.begin(8, directory).bytes(name.as_bytes()).u32(1).words(&NO_CHANGE)).0
    }

    fn mkdir(&self, directory: &str, name: &str) -> u32 {
        self.send(self.begin(9, directory).bytes(name.as_bytes()).words(&NO_CHANGE)).0
    }

    fn write(&self, file: &str, offset: u64, data: &[u8]) -> u32 {
        self.send(self.begin(7, file).u64(offset).words(&[data.len() as u32, 0]).bytes(data)).0
    }

    fn resize(&self, file: &str, size: u64) -> u32 {
        self.send(self.begin(2, file).words(&[0, 0, 0, 1]).u64(size).words(&[0, 0, 0])).0
    }

    fn remove(&self, directory: &str, name: &str) -> u32 {
        self.send(self.begin(12, directory).bytes(name.as_bytes())).0
    }

    fn rename(&self, name: &str, to: &str, to_name: &str) -> u32 {
        let mut call = self.begin(14, "/");
        self.send(call.bytes(name.as_bytes()).handle(&self.volume, self.inode(to).number).bytes(to_name.as_bytes())).0
    }

    fn content(&self, file: &str) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.volume.read(&path(file))?.0.read_to_end(&mut content)?;
        Ok(content)
    }

    fn usage(&self) -> (u64, u64) {
        self.volume.with(|tree| tree.usage()).unwrap()
    }

    /// One good call of each procedure.
    fn samples(&self) -> Vec<Vec<u8>> {
        let mut calls: Vec<_> = [1, 5, 18, 19, 20].map(|procedure| self.begin(procedure, "/file").0).into();
        let mut add = |call: &mut Writer| calls.push(call.0.clone());
        add(self.begin(2, "/file").words(&[1, 0o644, 1, 5, 1, 5, 1]).u64(9).words(&[1, 2, 3, 4, 0]));
        add(self.begin(3, "/").bytes(b"file"));
        add(self.begin(4, "/").u32(0x3f));
        add(self.begin(6, "/file").u64(0).u32(100));
        add(self.begin(7, "/file").u64(2).words(&[4, 0]).bytes(b"data"));
        add(self.begin(8, "/").bytes(b"new").u32(0).words(&NO_CHANGE));
        add(self.begin(9, "/").bytes(b"dir").words(&NO_CHANGE));
        add(self.begin(10, "/").bytes(b"sym").words(&NO_CHANGE).bytes(b"file"));
        add(self.begin(11, "/").bytes(b"fifo").u32(7).words(&NO_CHANGE));
        add(self.begin(12, "/").bytes(b"sym"));
        add(self.begin(13, "/").bytes(b"dir"));
        add(self.begin(14, "/").bytes(b"new").handle(&self.volume, ROOT).bytes(b"hard"));
        add(self.begin(15, "/file").handle(&self.volume, ROOT).bytes(b"hard"));
        add(self.begin(16, "/").u64(0).u64(0).u32(4096));
        add(self.begin(17, "/").u64(0).u64(0).words(&[4096, 4096]));
        add(self.begin(21, "/file").u64(0).u32(0));
        add(header(MOUNT, 1, 0).bytes(format!("/{}", self.volume.info().id).as_bytes()));
        calls
    }
}

#[test]
fn truncated_calls_change_nothing_and_garbage_leaves_the_volume_sound() {
    let (_dir, client) = fresh();
    client.create("/", "file");
    let (samples, header_bytes, before) = (client.samples(), header(NFS, 0, 0).0.len(), client.inode("/file").ctime);
    for call in &samples {
        for length in 0..call.len() {
            let status = client.connection.answer(&call[..length]).map(|reply| Reader(&reply[24..]).u32().unwrap());
            assert_eq!(status, (length >= header_bytes).then_some(GARBAGE_ARGUMENTS));
        }
    }
    assert_eq!((client.usage(), client.inode("/file").ctime), ((0, 1), before));

    let mut random = StdRng::seed_from_u64(1);
    for round in 0..6000 {
        let mut call = samples[round % samples.len()].clone();
        for _ in 0..random.random_range(0..3) {
            let at = random.random_range(0..call.len() / 4 - 1) * 4;
            let value = [0, 1, u64::MAX, u64::MAX >> 1, random.random()][random.random_range(0..5)].to_be_bytes();
            let width = [4, 8][random.random_range(0..2)];
            call[at..at + width].copy_from_slice(&value[8 - width..]);
        }
        assert!(client.connection.answer(&call).is_none_or(|reply| reply.len() <= MAX_CALL_BYTES));
    }
    assert!(!client.connection.guest.has_logged.load(Ordering::Relaxed));
    assert_eq!(client.usage().1, client.volume.list(&path("/"), 100).unwrap().len() as u64);
}

#[tokio::test]
async fn fragments_are_joined_and_an_overlong_record_ends_the_connection() {
    let (_dir, client) = fresh();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let server = tokio::spawn(client.connection.guest.clone().serve(listener.accept().await.unwrap().0));
    let call = header(NFS, 0, 0).0;
    let last = LAST_FRAGMENT | (call.len() as u32 - 8);
    let once = [&8u32.to_be_bytes()[..], &call[..8], &last.to_be_bytes(), &call[8..]].concat();
    stream.write_all(&[once.repeat(50), vec![0xff; 4]].concat()).await.unwrap();
    let mut replies = Vec::new();
    stream.read_to_end(&mut replies).await.unwrap();
    let number = Reader(&call).u32().unwrap();
    assert_eq!(replies, Writer::default().words(&[LAST_FRAGMENT | 24, number, 1, 0, 0, 0, 0]).0.repeat(50));
    server.await.unwrap();
}

#[test]
fn another_volume_is_out_of_reach() {
    let (_dir, client) = fresh();
    let volumes = &client.connection.guest.volumes;
    let other = volumes.volume(&volumes.create("", "other").unwrap().id).unwrap();
    client.create("/", "file");
    assert_eq!(client.send(header(MOUNT, 1, 0).bytes(format!("/{}", other.info().id).as_bytes())).0, 13);
    assert_eq!(client.send(header(NFS, 1, 0).handle(&other, ROOT)).0, STALE);
    assert_eq!(client.send(client.begin(15, "/file").handle(&other, ROOT).bytes(b"link")).0, 18);
    assert_eq!(client.send(client.begin(14, "/").bytes(b"file").handle(&other, ROOT).bytes(b"moved")).0, 18);
    assert_eq!(client.create("/", "../escape"), 22);
    assert!(other.list(&path("/"), 1).unwrap().is_empty());
}

#[test]
fn handles_outlive_the_server_but_not_their_files_and_the_verifier_changes() {
    let (dir, client) = fresh();
    client.create("/", "file");
    client.write("/file", 0, b"kept");
    let mut commit = client.begin(21, "/file");
    let (_, first) = client.send(commit.u64(0).u32(0));
    drop(client);

    let client = Client::of(&Volumes::open(dir.path(), LIMIT, []).unwrap(), "first", true);
    let (status, second) = client.send(&commit);
    assert_eq!((status, client.content("/file").unwrap()), (0, b"kept".to_vec()));
    assert_ne!(first.last_chunk::<8>(), second.last_chunk());
    assert_eq!((client.remove("/", "file"), client.create("/", "file")), (0, 0));
    assert_eq!(client.send(&commit).0, STALE);
}

#[test]
fn a_repeated_change_is_made_once_even_by_the_next_server() {
    let (dir, client) = fresh();
    client.create("/", "file");
    let mut link = client.begin(15, "/file");
    let first = client.send(link.handle(&client.volume, ROOT).bytes(b"link"));
    drop(client);

    let volumes = Volumes::open(dir.path(), LIMIT, ["first".to_owned()]).unwrap();
    assert_eq!((first.0, Client::of(&volumes, "first", true).send(&link)), (0, first));
    assert_eq!(Client::of(&volumes, "its fork", true).send(&link).0, 17);
}

#[test]
fn a_read_only_guest_changes_nothing() {
    let (_dir, writer) = fresh();
    writer.create("/", "file");
    let reader = Client::of(&writer.connection.guest.volumes, "reader", false);
    let before = [reader.inode("/").ctime, reader.inode("/file").ctime];
    let statuses: Vec<_> = reader.samples().into_iter().map(|call| reader.send(&Writer(call)).0).collect();
    assert_eq!(statuses, [0, 22, 0, 0, 0, 30, 0, 0, 0, 30, 30, 30, 30, 30, 30, 30, 30, 30, 0, 0, 0, 0]);
    assert_eq!([reader.inode("/").ctime, reader.inode("/file").ctime], before);
    assert!(reader.send(reader.begin(4, "/file").u32(0x0d)).1.ends_with(&[1]));
}

#[test]
fn an_exclusive_create_can_be_repeated_but_not_shared() {
    let (_dir, first) = fresh();
    let second = Client::of(&first.connection.guest.volumes, "second", true);
    let create = |client: &Client, verifier| client.send(client.begin(8, "/").bytes(b"lock").u32(2).u64(verifier)).0;
    assert_eq!([create(&first, 1), create(&first, 1), create(&first, 2), create(&second, 1)], [0, 0, 17, 17]);
    drop(first);
    assert_eq!(create(&second, 1), 0);
}

#[test]
fn a_listing_misses_nothing_while_its_entries_are_removed() {
    let (_dir, client) = fresh();
    let names: Vec<_> = (0..40).map(|number| format!("file-{number}")).collect();
    names.iter().for_each(|name| assert_eq!(client.create("/", name), 0));
    let (mut seen, mut cookie, mut whole) = (Vec::new(), 2, false);
    while !whole {
        let (status, reply) = client.send(client.begin(16, "/").u64(cookie).u64(0).u32(300));
        assert!(status == 0 && reply.len() <= 300);
        let mut reply = Reader(&reply[4 + ATTRIBUTE_BYTES + 8..]);
        while let Some((_, name, next)) = reply.optional(|r| Ok((r.u64()?, r.bytes()?, r.u64()?))).unwrap() {
            seen.push(String::from_utf8(name.into()).unwrap());
            assert_eq!(client.remove("/", seen.last().unwrap()), 0);
            cookie = next;
        }
        whole = reply.u32().unwrap() == 1;
    }
    assert_eq!(seen, names);
}

#[test]
fn renames_and_permissions_follow_posix() {
    let (_dir, mut client) = fresh();
    assert_eq!([client.mkdir("/", "a"), client.mkdir("/a", "b"), client.mkdir("/", "c")], [0; 3]);
    client.create("/", "file");
    assert_eq!(client.rename("a", "/a/b", "loop"), 22);
    assert_eq!(client.rename("c", "/", "a"), 66);
    assert_eq!([client.rename("file", "/", "c"), client.rename("c", "/", "file")], [21, 20]);
    assert_eq!(client.rename("c", "/a", "b"), 0);
    assert_eq!((client.inode("/").links, client.inode("/a").links, client.usage().1), (3, 3, 3));

    client.volume.set_ownership(&path("/"), Ownership { mode: Some(0o1777), ..Ownership::default() }).unwrap();
    client.uid = 2000;
    assert_eq!([client.create("/a", "x"), client.write("/file", 0, b"x"), client.remove("/", "file")], [13, 13, 1]);
    assert_eq!((client.create("/", "own"), client.inode("/own").uid), (0, 2000));
}

#[test]
fn bytes_are_limited_and_come_back() {
    let (_dir, client) = fresh();
    client.create("/", "file");
    assert_eq!([client.write("/file", u64::MAX, b"x"), client.resize("/file", LIMIT + 1)], [28, 28]);
    assert_eq!([client.write("/file", 0, b"secret"), client.resize("/file", 2), client.resize("/file", 4)], [0; 3]);
    assert_eq!(client.content("/file").unwrap(), b"se\0\0");

    let upload = |at| client.volume.clone().upload(path(at), Ownership::default(), true, 0).unwrap();
    let mut failing = upload("/file");
    failing.append(&vec![1; LIMIT as usize]).unwrap();
    assert_eq!(client.write("/file", 4, b"x"), 28);
    assert!(failing.append(b"x").unwrap_err().is_full());
    drop(failing);
    assert_eq!(client.content("/file").unwrap(), b"se\0\0");

    for _ in 0..2 {
        let mut whole = upload("/file");
        whole.append(&vec![1; LIMIT as usize]).unwrap();
        whole.finish().unwrap();
    }
    assert_eq!((client.usage(), client.remove("/", "file"), client.usage()), ((LIMIT, 1), 0, (0, 0)));
    for folder in [client.volume.uploads(), client.volume.data_path(0).parent().unwrap().into()] {
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    }
}

#[test]
fn lost_data_is_an_error_and_links_stay_inside() {
    let (_dir, client) = fresh();
    client.create("/", "file");
    client.write("/file", 0, b"whole");
    client.mkdir("/", "dir");
    for (name, target) in [("near", "../file"), ("absolute", "/file"), ("above", "../../file"), ("loop", "loop")] {
        client.send(client.begin(10, "/dir").bytes(name.as_bytes()).words(&NO_CHANGE).bytes(target.as_bytes()));
        match client.content(&format!("/dir/{name}")) {
            Ok(content) => assert_eq!((name, &content[..]), ("near", &b"whole"[..])),
            Err(error) => assert!(name != "near" && matches!(error, Error::Invalid(_)), "{name}: {error}"),
        }
    }
    fs::write(client.volume.data_path(client.inode("/file").number), "who").unwrap();
    assert!(matches!(client.content("/file"), Err(Error::Damaged(_))));
    assert_eq!(client.send(client.begin(6, "/file").u64(0).u32(5)).0, 5);
}
