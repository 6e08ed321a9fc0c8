//! Keeps what the destination service has sent, so that an agent that restarts can go on from it.
//!
//! The journal is the responses themselves: a snapshot, and then the changes since. A new snapshot goes into the
//! other of two files. So whenever an agent is killed, one of them holds whole batches up to its last.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use prost::Message;

use super::wire::WatchResponse;

/// The changes may take as much room as the snapshot and this much more, before a new snapshot is due.
const SPARE_BYTES: u64 = 256 << 10;

pub(crate) struct Journal {
    files: [File; 2],
    /// The file with the last whole batch.
    current: usize,
    /// Where that batch ends. Zero if there is none.
    length: u64,
    snapshot_length: u64,
    /// The file that the unfinished batch is going into, and how far that has got.
    writing: Option<(usize, u64)>,
}

impl Journal {
    pub(crate) fn new(files: [File; 2]) -> Self {
        Self { files, current: 0, length: 0, snapshot_length: 0, writing: None }
    }

    /// The whole batches that an earlier agent left, and how long ago it wrote the last.
    pub(crate) fn read(&mut self) -> io::Result<(Vec<WatchResponse>, Duration)> {
        let modified =
            [self.files[0].metadata()?.modified()?, self.files[1].metadata()?.modified()?];
        let newer = usize::from(modified[1] > modified[0]);
        for index in [newer, 1 - newer] {
            let mut bytes = vec![0; self.files[index].metadata()?.len() as usize];
            self.files[index].read_exact_at(&mut bytes, 0)?;
            let (mut rest, mut responses, mut whole) = (&bytes[..], Vec::new(), 0);
            while let Ok(response) = WatchResponse::decode_length_delimited(&mut rest) {
                if responses.push_mut(response).position.is_some() {
                    whole = responses.len();
                    self.length = (bytes.len() - rest.len()) as u64;
                }
            }
            responses.truncate(whole);
            if whole > 0 {
                self.current = index;
                return Ok((responses, modified[index].elapsed().unwrap_or_default()));
            }
        }
        Ok(Default::default())
    }

    /// Forgets a batch that was never finished.
    pub(crate) fn abandon_batch(&mut self) {
        self.writing = None;
    }

    /// After an error the journal is empty, since it would be out of date.
    pub(crate) fn write(&mut self, response: &WatchResponse) -> io::Result<()> {
        self.try_write(response).inspect_err(|_| {
            self.files.iter().for_each(|file| drop(file.set_len(0)));
        })
    }

    pub(crate) fn wants_snapshot(&self) -> bool {
        self.length > 2 * self.snapshot_length + SPARE_BYTES
    }

    fn try_write(&mut self, response: &WatchResponse) -> io::Result<()> {
        let start =
            if response.snapshot { (1 - self.current, 0) } else { (self.current, self.length) };
        if self.writing.is_none() {
            self.files[start.0].set_len(start.1)?;
        }
        let (index, offset) = self.writing.unwrap_or(start);
        let bytes = response.encode_length_delimited_to_vec();
        self.files[index].write_all_at(&bytes, offset)?;
        let end = offset + bytes.len() as u64;
        self.writing = Some((index, end));
        if response.position.is_none() {
            return Ok(());
        }
        if response.snapshot {
            self.files[self.current].set_len(0)?;
            self.snapshot_length = end;
        }
        (self.current, self.length, self.writing) = (index, end, None);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::wire, *};

    #[test]
    fn wherever_an_agent_is_killed_the_next_reads_its_last_whole_state() {
        let part = |snapshot, revision: Option<u64>| WatchResponse {
            snapshot,
            position: revision.map(|revision| wire::Position { epoch: 1, revision }),
            put: vec![wire::Object { name: "name".into(), kind: None }.encode_to_vec().into()],
            ..WatchResponse::default()
        };
        let sent = [(true, None), (true, Some(1)), (false, None), (false, Some(2))];
        let sent = [sent, sent.map(|(snapshot, revision)| (snapshot, revision.map(|n| n + 2)))];
        let sent: Vec<_> = sent.concat().into_iter().map(|(a, b)| part(a, b)).collect();
        let wanted = [0..0, 0..0, 0..2, 0..2, 0..4, 0..4, 4..6, 4..6, 4..8];
        for (count, wanted) in wanted.into_iter().enumerate() {
            let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
            let open = || Journal::new(files.each_ref().map(|file| file.try_clone().unwrap()));
            let mut journal = open();
            sent[..count].iter().for_each(|response| journal.write(response).unwrap());
            // The write that the kill cut short.
            let (index, end) = journal.writing.unwrap_or((journal.current, journal.length));
            files[index].write_all_at(&sent[1].encode_length_delimited_to_vec()[..9], end).unwrap();
            let mut next = open();
            assert_eq!(next.read().unwrap().0, sent[wanted.clone()], "after {count}");
            let more = part(wanted.is_empty(), Some(9));
            next.write(&more).unwrap();
            assert_eq!(
                open().read().unwrap().0,
                [&sent[wanted], &[more]].concat(),
                "after {count}"
            );
        }
    }
}
