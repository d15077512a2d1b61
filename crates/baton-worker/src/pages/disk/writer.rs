//! The one thread that writes to the disk tier, so that a slot ends up with the last page that was given to it.

use std::sync::{Arc, Mutex, Weak, mpsc};
use std::{io, thread};

use baton_engine::PageName;
use futures::channel::oneshot;

use super::files::{Files, Record};
use super::{Contents, State};
use crate::pages::format::Checksum;
use crate::pages::{PendingPage, lock};

pub(super) enum WriterCommand {
    Write { name: PageName, slot: usize, page: PendingPage },
    Flush(oneshot::Sender<()>),
}

pub(super) struct Writer {
    /// Weak, so that the files are unlocked as soon as the tier is dropped.
    files: Weak<Files>,
    state: Arc<Mutex<State>>,
    /// The serial number of the newest record.
    serial: u64,
    has_warned: bool,
}

impl Writer {
    pub(super) fn new(files: &Arc<Files>, state: &Arc<Mutex<State>>, serial: u64) -> Self {
        Self { files: Arc::downgrade(files), state: Arc::clone(state), serial, has_warned: false }
    }

    /// The thread ends when the sender is dropped.
    pub(super) fn start(self) -> io::Result<mpsc::Sender<WriterCommand>> {
        let (sender, commands) = mpsc::channel();
        thread::Builder::new().name("baton-disk".into()).spawn(move || self.run(&commands))?;
        Ok(sender)
    }

    fn run(mut self, commands: &mpsc::Receiver<WriterCommand>) {
        for command in commands {
            match command {
                WriterCommand::Write { name, slot, page } => {
                    let Ok(page) = futures::executor::block_on(page) else { return };
                    let Some(files) = self.files.upgrade() else { return };
                    self.write(&files, name, slot, &page);
                }
                WriterCommand::Flush(flushed) => drop(flushed.send(())),
            }
        }
    }

    fn write(&mut self, files: &Files, name: PageName, slot: usize, page: &[u8]) {
        self.serial += 1;
        let checksum = files.format.checksum(name, page);
        let written = files.write(slot, Record { name, checksum, serial: self.serial }, page);
        self.finish(name, slot, written.map(|()| checksum));
    }

    /// A slot whose write failed is never used again, and the files grow no further.
    pub(super) fn finish(&mut self, name: PageName, slot: usize, written: io::Result<Checksum>) {
        let mut state = lock(&self.state);
        *state.queued_like(name) -= 1;
        match (written, state.entry(name, slot)) {
            (Ok(checksum), Some(entry)) => entry.contents = Contents::Written(checksum),
            (Ok(_), None) => {}
            (Err(error), _) => {
                state.remove(name, slot);
                state.max_slots = state.used_slots;
                drop(state);
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(
                        "cannot write to --kv-disk, so it holds fewer pages than --kv-disk-tokens: {error}"
                    );
                }
            }
        }
    }
}
