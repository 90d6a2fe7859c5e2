//! A batch's input: read once to check and to index it, and then row by row. Rows stay on disk.

use super::row;
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;

const MAX_LINE: u64 = 256 << 20;

/// A line that is not blank.
pub struct Row {
    offset: u64,
    pub line: u64,
    length: u32,
    checksum: u32,
}

pub struct Input {
    file: File,
    pub rows: Vec<Row>,
    /// The rows that no engine is given, in order.
    pub bad: Vec<u64>,
    /// Of the rows alone, so other line endings make no other input.
    pub digest: Vec<u8>,
}

impl Input {
    /// `report` is told the number and the flaw of each bad line.
    pub fn read(file: File, mut report: impl FnMut(u64, String)) -> Result<Self> {
        let (mut rows, mut bad, mut digest) = (Vec::new(), Vec::new(), Sha256::new());
        let mut reader = BufReader::with_capacity(1 << 20, &file);
        let (mut bytes, mut offset) = (Vec::new(), 0);
        for line in 1.. {
            bytes.clear();
            let length = reader.by_ref().take(MAX_LINE + 1).read_until(b'\n', &mut bytes)? as u64;
            ensure!(
                length <= MAX_LINE,
                "line {line} is longer than {} MB; write one request on each line",
                MAX_LINE >> 20
            );
            if length == 0 {
                break;
            }
            let request = row::trimmed(&bytes);
            if !request.is_empty() {
                if let Some(flaw) = row::flaw(request) {
                    bad.push(rows.len() as u64);
                    report(line, flaw);
                }
                digest.update(request);
                digest.update(b"\n");
                rows.push(Row {
                    offset,
                    line,
                    length: length as u32,
                    checksum: crc32fast::hash(request),
                });
            }
            offset += length;
        }
        Ok(Self { file, rows, bad, digest: digest.finalize().to_vec() })
    }

    pub fn is_bad(&self, row: u64) -> bool {
        self.bad.binary_search(&row).is_ok()
    }

    pub fn row(&self, row: u64) -> Result<Vec<u8>> {
        let Row { offset, line, length, checksum } = self.rows[row as usize];
        let mut bytes = vec![0; length as usize];
        match self.file.read_exact_at(&mut bytes, offset) {
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => Err(error)?,
            _ => {}
        }
        let request = row::trimmed(&bytes);
        ensure!(
            crc32fast::hash(request) == checksum,
            "line {line} of the input has changed while the batch ran; leave the file alone until it is done"
        );
        Ok(request.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Seek, Write};

    const ROW: &str = r#"{"custom_id":"a","method":"POST","url":"/score","body":{}}"#;

    fn read(text: &str) -> (Input, Vec<u64>) {
        let (mut file, mut lines) = (tempfile::tempfile().unwrap(), Vec::new());
        file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
        (Input::read(file, |line, _| lines.push(line)).unwrap(), lines)
    }

    #[test]
    fn marks_line_endings_and_blank_lines_change_nothing_but_the_line_numbers() {
        let (plain, _) = read(&format!("{ROW}\nbad\n{ROW}\n"));
        let (input, lines) = read(&format!("\u{feff}{ROW}\r\n\r\n \t\nbad\r\n\u{feff} {ROW}"));
        assert_eq!((&input.digest, &input.bad, lines), (&plain.digest, &vec![1], vec![4]));
        assert_eq!([0, 2].map(|row| input.row(row).unwrap()), [ROW.as_bytes(); 2]);
    }

    #[test]
    fn a_row_that_has_changed_or_gone_is_never_sent() {
        let (input, _) = read(&format!("{ROW}\n{ROW}\n"));
        input.file.write_all_at(b"b", 14).and_then(|()| input.file.set_len(70)).unwrap();
        for (row, words) in [(0, "line 1 of"), (1, "line 2 of")] {
            assert!(input.row(row).unwrap_err().to_string().starts_with(words));
        }
    }
}
