use std::fs;
use std::os::unix::fs::PermissionsExt;

use baton_core::PageHash;
use futures::FutureExt;

use super::*;
use crate::testing::tiny_model;

struct Folder {
    root: tempfile::TempDir,
    buffers: HostPagePool,
}

fn name(number: u8) -> PageName {
    PageName { hash: PageHash([number; 16]), group: 0 }
}

impl Folder {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), buffers: tiny_model().tiers.buffers.clone() }
    }

    fn path(&self, file: &str) -> std::path::PathBuf {
        self.root.path().join("kv").join(file)
    }

    fn try_open(&self, fingerprint: &str, capacity: usize) -> io::Result<DiskTier> {
        let format = PageFormat::new(fingerprint, self.buffers.layout()).unwrap();
        let max_queued = QueuedPages { of_kv: 100, of_snapshots: 0 };
        let settings = DiskSettings { folder: &self.path(""), format, capacity, max_queued };
        DiskTier::open(&settings, &Paging::new(16, &[]), &self.buffers)
    }

    fn open(&self, fingerprint: &str, capacity: usize) -> DiskTier {
        self.try_open(fingerprint, capacity).unwrap()
    }

    /// Writes pages that are filled with their numbers.
    async fn write(&self, disk: &DiskTier, numbers: impl IntoIterator<Item = u8>) {
        for number in numbers {
            let mut page = self.buffers.allocate(0).unwrap();
            let (sender, pending) = oneshot::channel();
            page.fill(number);
            sender.send(Arc::new(page)).ok();
            disk.write(name(number), pending.shared());
        }
        disk.flush().await;
    }

    fn change(&self, file: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(file)).unwrap();
        change(&mut bytes);
        fs::write(self.path(file), bytes).unwrap();
    }
}

/// The numbers of the pages that it gives, each of which must be the one that was written.
async fn readable(disk: &DiskTier) -> Vec<u8> {
    let number = |page: Page| {
        assert!(page.bytes.iter().all(|&byte| byte == page.name.hash.0[0]));
        page.name.hash.0[0]
    };
    disk.read((0..20).map(name).collect()).map(number).collect().await
}

#[tokio::test]
async fn the_newest_pages_outlive_a_restart_within_the_size_that_is_set() {
    let folder = Folder::new();
    folder.write(&folder.open("a", 4), 1..=6).await;
    let disk = folder.open("a", 4);
    folder.write(&disk, [7]).await;
    assert_eq!(readable(&disk).await, [4, 5, 6, 7]);
    drop(disk);
    assert_eq!(readable(&folder.open("a", 2)).await, [5, 6]);
    assert_eq!(
        fs::metadata(folder.path("kv-0.pages")).unwrap().len() as usize,
        2 * folder.buffers.layout().bytes(0)
    );
}

#[tokio::test]
async fn damage_costs_only_the_pages_that_it_touches() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &[u8]); 6] = [
        ("kv-0.pages", |bytes| bytes[0] ^= 1, &[2, 3]),
        ("kv-0.pages", |bytes| _ = bytes.pop(), &[1, 2]),
        ("kv-0.pages", |bytes| bytes.reverse(), &[2]),
        ("kv-0.index", |bytes| bytes[128 + 33] ^= 1, &[1, 3]),
        ("kv-0.index", |bytes| _ = bytes.pop(), &[1, 2]),
        // The header of another version.
        ("kv-0.index", |bytes| bytes[28] = b'0', &[]),
    ];
    let folder = Folder::new();
    for (file, damage, sound) in cases {
        fs::remove_dir_all(folder.path("")).ok();
        folder.write(&folder.open("a", 3), 1..=3).await;
        folder.change(file, damage);
        let disk = folder.open("a", 3);
        assert_eq!(readable(&disk).await, sound, "{file}");
        assert_eq!(disk.state().index.len(), sound.len(), "a damaged page is forgotten");
        folder.write(&disk, (1..=3).filter(|number| !sound.contains(number))).await;
        assert_eq!(readable(&disk).await, [1, 2, 3], "and its slot is used again");
    }
}

#[tokio::test]
async fn workers_share_a_folder_and_each_finds_the_pages_of_its_fingerprint() {
    let folder = Folder::new();
    let (first, second) = (folder.open("a", 4), folder.open("b", 4));
    folder.write(&first, [1]).await;
    folder.write(&second, [2]).await;
    drop((first, second));
    let second = folder.open("b", 4);
    assert_eq!(readable(&second).await, [2]);
    assert_eq!(readable(&folder.open("a", 4)).await, [1]);
    assert!(readable(&folder.open("c", 4)).await.is_empty());
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 4);
}

#[tokio::test]
async fn a_full_disk_keeps_the_slots_that_it_has() {
    let folder = Folder::new();
    let disk = folder.open("a", 10);
    folder.write(&disk, 1..=3).await;
    let mut writer = Writer::new(&disk.files, &disk.state, 0);
    disk.state().queued.of_kv += 1;
    writer.finish(name(3), 2, Err(io::ErrorKind::StorageFull.into()));
    folder.write(&disk, [4]).await;
    assert_eq!(readable(&disk).await, [2, 4]);
}

#[test]
fn its_files_are_private_and_never_links() {
    let folder = Folder::new();
    let mode = |file| fs::metadata(folder.path(file)).unwrap().permissions().mode() & 0o777;
    drop(folder.open("a", 4));
    fs::set_permissions(folder.path("kv-0.pages"), fs::Permissions::from_mode(0o644)).unwrap();
    drop(folder.open("a", 4));
    assert_eq!(["", "kv-0.index", "kv-0.pages"].map(mode), [0o700, 0o600, 0o600]);

    let target = folder.root.path().join("precious");
    fs::write(&target, "kept").unwrap();
    fs::remove_file(folder.path("kv-0.pages")).unwrap();
    std::os::unix::fs::symlink(&target, folder.path("kv-0.pages")).unwrap();
    assert!(folder.try_open("b", 4).is_err());
    assert_eq!(fs::read_to_string(target).unwrap(), "kept");
}
