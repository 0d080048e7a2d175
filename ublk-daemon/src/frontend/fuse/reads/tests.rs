use std::os::unix::net::UnixDatagram;
use std::path::Path;

use overlaybd::{Disk, LayerWriter};

use super::*;
use crate::ids::{BlobId, VmId};
use crate::isolation::cgroup::Cgroup;
use crate::storage::cache::tests::{deliver, noise};
use crate::storage::drive::Drive;
use crate::storage::memory::MemoryImage;
use crate::storage::store::BlobStore;

const SIZE: usize = 1 << 20;
/// Offsets in a chunk that is cached, and in one that is not.
const HERE: u64 = 0;
const REMOTE: u64 = 5 << 16;

/// Two VMs, with uids 1 and 2, on one remote layer. A socket stands in for the kernel.
struct Fixture {
    dir: tempfile::TempDir,
    store: BlobStore,
    views: Views,
    domains: [Arc<FaultDomain>; 2],
    image: Arc<MemoryImage>,
    file: Vec<u8>,
    connection: Arc<OwnedFd>,
    kernel: UnixDatagram,
}

impl Fixture {
    fn new() -> Self {
        let (dir, id) = (tempfile::tempdir().unwrap(), BlobId::fresh());
        let (store, views) = (BlobStore::for_test(dir.path()), Views::new(dir.path().to_owned()));
        let mut layer = LayerWriter::new(Vec::new(), SIZE as u64).unwrap();
        layer.write(0, &noise(SIZE)).unwrap();
        let file = layer.finish().unwrap();
        store.mark_remote(&[(id.clone(), file.len() as u64)]).unwrap();
        deliver(&store.cache, &id, &file, [0, 16]);
        let domains = [1, 2].map(|uid| {
            let domain = FaultDomain::new(Cgroup::for_test(dir.path().join("absent")));
            views.add_domain(&VmId::parse(&uid.to_string()).unwrap(), uid, domain.clone());
            domain
        });
        let (image, (ours, kernel)) = (views.memory(&[id], &store).unwrap().0, UnixDatagram::pair().unwrap());
        Self { dir, store, views, domains, image, file, connection: Arc::new(ours.into()), kernel }
    }

    fn id(&self) -> &BlobId {
        &self.image.layers()[0]
    }

    fn ask(&self, unique: u64, nodeid: u64, uid: u32, offset: u64, flags: i32) {
        let asked = ReadIn { offset, size: 4096, flags: flags as u32, ..ReadIn::default() };
        answer(
            &self.views,
            &self.connection,
            &InHeader { unique, nodeid, uid, ..InHeader::default() },
            &asked,
            &mut [0; 4096],
        );
    }

    fn expect(&self, unique: u64, outcome: Result<u64, Errno>) {
        let mut reply = [0; 8192];
        let len = self.kernel.recv(&mut reply).unwrap();
        let data = outcome.map_or(&[][..], |offset| &self.file[4096 + offset as usize..][..4096]);
        let error = outcome.err().map_or(0, |errno| -errno.raw_os_error());
        assert_eq!([&reply[..4], &reply[4..8]], [(len as u32).to_ne_bytes(), error.to_ne_bytes()]);
        assert_eq!(reply[8..16], unique.to_ne_bytes());
        assert!(reply[16..len] == *data);
    }
}

fn node(path: &Path) -> u64 {
    path.file_name().unwrap().to_str().unwrap().parse().unwrap()
}

#[test]
fn a_read_that_waits_holds_up_no_other_and_ends_with_its_own_vm_only() {
    let fixture = Fixture::new();
    let memory = fixture.image.inode();
    for uid in [0, 1, 2] {
        fixture.ask(uid.into(), memory, uid, REMOTE, 0);
    }
    fixture.ask(3, memory, 2, HERE, 0);
    fixture.expect(3, Ok(HERE));
    fixture.domains[0].abandon().unwrap();
    fixture.expect(1, Err(Errno::IO));
    drop(fixture.image.cancel_kernel_reads());
    fixture.expect(0, Err(Errno::IO));
    deliver(&fixture.store.cache, fixture.id(), &fixture.file, [5]);
    fixture.expect(2, Ok(REMOTE));
    assert!(fixture.image.fault().is_none() && fixture.domains.iter().all(|domain| domain.fault().is_none()));
}

#[test]
fn a_chunk_that_cannot_be_had_ends_its_reader_and_preloading_asks_for_none() {
    let fixture = Fixture::new();
    let fetches = fixture.store.cache.subscribe();
    fixture.ask(1, fixture.image.inode(), 0, REMOTE, libc::O_NONBLOCK);
    fixture.expect(1, Err(Errno::AGAIN));
    assert!(fetches.is_empty());
    fixture.ask(2, fixture.image.inode(), 1, REMOTE, 0);
    fixture.store.cache.report(fixture.id(), &[5], "the cause", true);
    fixture.expect(2, Err(Errno::IO));
    assert!(fixture.domains[0].fault().unwrap().contains("the cause"));
    assert!(fixture.image.fault().is_none() && !fixture.domains[1].is_abandoned());
}

#[test]
fn a_read_only_drive_larger_than_its_layers_is_read_and_never_changed() {
    let fixture = Fixture::new();
    let top = tempfile::tempdir_in(&fixture.dir).unwrap();
    let disk = Disk::create(fixture.store.stack(fixture.image.layers()).unwrap(), top.path(), 2 * SIZE as u64).unwrap();
    let drive = Arc::new(Drive::empty(disk.size(), true, fixture.domains[0].clone()));
    drive.insert(disk);
    assert_eq!([drive.write(&[1; 512], REMOTE), drive.discard(REMOTE, 512)], [Err(Errno::ROFS); 2]);
    let mut beyond = [1; 512];
    assert!(drive.read(&mut beyond, SIZE as u64).is_ok() && beyond == [0; 512]);
    fixture.ask(1, node(&fixture.views.add_disk(&VmId::parse("1").unwrap(), 8, drive)), 1, REMOTE, 0);
    deliver(&fixture.store.cache, fixture.id(), &fixture.file, [5]);
    fixture.expect(1, Ok(REMOTE));
}

/// The first write to a range is left out: it adds to the top's index, which grows a node at a time.
#[test]
fn requests_for_data_that_is_here_allocate_nothing() {
    let fixture = Fixture::new();
    let top = tempfile::tempdir_in(&fixture.dir).unwrap();
    let disk = Disk::create(fixture.store.stack(fixture.image.layers()).unwrap(), top.path(), SIZE as u64).unwrap();
    let drive = Arc::new(Drive::empty(disk.size(), false, fixture.domains[0].clone()));
    drive.insert(disk);
    let view = node(&fixture.views.add_disk(&VmId::parse("1").unwrap(), 0, drive.clone()));
    let requests = || {
        let mut found = [0; 16 << 10];
        drive.write(&[7; 4096], 8192).unwrap();
        drive.read(&mut found, HERE).unwrap();
        assert!(found[..8192] == fixture.file[4096..][..8192] && found[8192..][..4096] == [7; 4096]);
        for file in [view, fixture.image.inode()] {
            fixture.ask(1, file, 1, HERE, 0);
            fixture.expect(1, Ok(HERE));
        }
    };
    assert_ne!(allocation_counter::measure(requests).count_total, 0);
    assert_eq!(allocation_counter::measure(requests).count_total, 0);
}

#[test]
fn a_panic_in_a_request_ends_only_its_vm() {
    let fixture = Fixture::new();
    let top = tempfile::tempdir_in(&fixture.dir).unwrap();
    let disk = Disk::create(fixture.store.stack(fixture.image.layers()).unwrap(), top.path(), SIZE as u64).unwrap();
    let drive = Drive::empty(disk.size(), false, fixture.domains[0].clone());
    drive.insert(disk);

    assert_eq!(drive.write_with(0, 4096, |_, _| panic!("on purpose")), Err(Errno::IO));
    assert!(fixture.domains[0].fault().unwrap().contains("on purpose") && fixture.domains[0].is_abandoned());
    fixture.ask(1, fixture.image.inode(), 2, HERE, 0);
    fixture.expect(1, Ok(HERE));
}
