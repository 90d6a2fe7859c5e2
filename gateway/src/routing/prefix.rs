//! A guess at which replicas hold a prompt's start in their prefix caches.

/// About one of vLLM's 16-token cache blocks.
const BLOCK_BYTES: usize = 64;
const BUCKETS: usize = 1 << 16;
const WAYS: usize = 8;
/// A match of a smaller share of the prompt saves too little to route by.
const SMALLEST_SHARE: u64 = 8;

/// Hashes of ever longer starts of a prompt, with their lengths.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefix(Vec<(u64, u64)>);

pub struct Fingerprinter {
    hash: u64,
    /// Of the blocks that are in `hash`.
    length: u64,
    next_mark: u64,
    /// The start of the next block, and how much of it has come.
    partial: [u8; BLOCK_BYTES],
    filled: usize,
    marks: Vec<(u64, u64)>,
}

impl Default for Fingerprinter {
    fn default() -> Self {
        // Room for a prompt of 64 KiB.
        let marks = Vec::with_capacity(64);
        Fingerprinter {
            hash: 0,
            length: 0,
            next_mark: BLOCK_BYTES as u64,
            partial: [0; BLOCK_BYTES],
            filled: 0,
            marks,
        }
    }
}

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

fn folded_product(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    (product >> 64) as u64 ^ product as u64
}

fn mix(hash: u64, word: u64) -> u64 {
    folded_product(hash ^ word ^ 0x243f_6a88_85a3_08d3, ODD)
}

/// No product waits for another, so the CPU works on all four at once.
fn digest(block: &[u8; BLOCK_BYTES]) -> u64 {
    let (words, _) = block.as_chunks();
    let keyed = |at: usize| u64::from_le_bytes(words[at]) ^ ODD.wrapping_mul(at as u64 + 1);
    (0..words.len() / 2)
        .fold(0, |sum, pair| sum ^ folded_product(keyed(2 * pair), keyed(2 * pair + 1)))
}

impl Fingerprinter {
    pub fn feed(&mut self, text: &[u8]) {
        let (start, rest) = text.split_at(text.len().min(BLOCK_BYTES - self.filled));
        self.partial[self.filled..][..start.len()].copy_from_slice(start);
        self.filled += start.len();
        if self.filled == BLOCK_BYTES {
            self.absorb(&[self.partial]);
            let (blocks, end) = rest.as_chunks();
            self.absorb(blocks);
            self.partial[..end.len()].copy_from_slice(end);
            self.filled = end.len();
        }
    }

    fn absorb(&mut self, mut blocks: &[[u8; BLOCK_BYTES]]) {
        while !blocks.is_empty() {
            let due = ((self.next_mark - self.length) as usize / BLOCK_BYTES).min(blocks.len());
            self.hash =
                blocks[..due].iter().fold(self.hash, |hash, block| mix(hash, digest(block)));
            self.length += (due * BLOCK_BYTES) as u64;
            blocks = &blocks[due..];
            if self.length == self.next_mark {
                // Eight marks for each doubling in length, so that a long prompt costs few more.
                self.next_mark += (1 << self.length.ilog2() >> 3).max(BLOCK_BYTES as u64);
                self.marks.push((self.hash, self.length));
            }
        }
    }

    /// Each model name, and so each LoRA adapter, has cache entries of its own.
    pub fn finish(mut self, model: &[u8]) -> Prefix {
        let model = model.iter().fold(0, |hash, &byte| mix(hash, byte.into()));
        for (hash, _) in &mut self.marks {
            *hash = mix(*hash, model);
        }
        Prefix(self.marks)
    }
}

/// A 4 MiB cache of (part of a hash, replica) pairs, the most recent first in each bucket.
pub struct PrefixTable(Vec<Bucket>);

/// Exactly one line of the CPU's cache.
#[derive(Clone, Default)]
#[repr(align(64))]
struct Bucket {
    tags: [u32; WAYS],
    replicas: [u32; WAYS],
}

impl Bucket {
    /// With no branch, the CPU compares several at once.
    fn count(&self, tag: u32) -> u32 {
        self.tags.iter().map(|&other| u32::from(other == tag)).sum()
    }

    fn put_first(&mut self, tag: u32, replica: u32) {
        let is_it = |&way: &usize| (self.tags[way], self.replicas[way]) == (tag, replica);
        let place = if self.count(tag) == 0 { None } else { (0..WAYS).find(is_it) };
        for (column, value) in [(&mut self.tags, tag), (&mut self.replicas, replica)] {
            match place {
                Some(place) => column.copy_within(..place, 1),
                // With a fixed length, the compiler copies inline.
                None => column.copy_within(..WAYS - 1, 1),
            }
            column[0] = value;
        }
    }
}

impl Default for PrefixTable {
    fn default() -> Self {
        PrefixTable(vec![Bucket::default(); BUCKETS])
    }
}

/// The tag is never 0, which is that of an empty entry.
fn locate(hash: u64) -> (usize, u32) {
    (hash as usize % BUCKETS, (hash >> 32) as u32 | 1)
}

impl PrefixTable {
    pub fn record(&mut self, prefix: &Prefix, replica: u32) {
        for &(hash, _) in &prefix.0 {
            let (bucket, tag) = locate(hash);
            self.0[bucket].put_first(tag, replica);
        }
    }

    /// The `eligible` replicas that hold the most of `prefix`; none if it makes no difference.
    pub fn holders(&self, prefix: &Prefix, eligible: impl Fn(u32) -> bool) -> Vec<u32> {
        // Touched in a loop with no branch, the buckets come from memory side by side.
        let touched = prefix.0.iter().map(|&(hash, _)| self.0[locate(hash).0].tags[0]);
        std::hint::black_box(touched.fold(0, u32::wrapping_add));
        let whole = prefix.0.last().map_or(0, |&(_, length)| length);
        let worthwhile = |&&(_, length): &&(u64, u64)| length * SMALLEST_SHARE >= whole;
        for &(hash, _) in prefix.0.iter().rev().take_while(worthwhile) {
            let (bucket, tag) = locate(hash);
            let bucket = &self.0[bucket];
            match bucket.count(tag) as usize {
                0 => continue,
                // So common that more replicas hold it than a bucket can name.
                WAYS => break,
                _ => {}
            }
            let ways = (0..WAYS).filter(|&way| bucket.tags[way] == tag);
            let holders: Vec<u32> =
                ways.map(|way| bucket.replicas[way]).filter(|&replica| eligible(replica)).collect();
            if !holders.is_empty() {
                return holders;
            }
        }
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_byte_and_its_place_count() {
        let last_hash = |at: usize, byte: u8| {
            let mut text = [b'a'; 2 * BLOCK_BYTES];
            text[at] = byte;
            let mut prompt = Fingerprinter::default();
            prompt.feed(&text);
            prompt.finish(b"m").0[1].0
        };
        let changes = (0..2 * BLOCK_BYTES).flat_map(|at| (b'b'..=b'z').map(move |byte| (at, byte)));
        let hashes: HashSet<u64> = changes.clone().map(|(at, byte)| last_hash(at, byte)).collect();
        assert_eq!(hashes.len(), changes.count());
    }
}
