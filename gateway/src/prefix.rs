//! A guess at which replicas hold a prompt's start in their prefix caches.

/// About one of vLLM's 16-token cache blocks.
const BLOCK_BYTES: u64 = 64;
const BUCKETS: usize = 1 << 16;
const WAYS: usize = 8;
/// A match of a smaller share of the prompt saves too little to route by.
const SMALLEST_SHARE: u64 = 8;

/// Hashes of ever longer starts of a prompt, with their lengths.
#[derive(Debug, Default, PartialEq)]
pub struct Prefix(Vec<(u64, u64)>);

pub struct Fingerprinter {
    hash: u64,
    word: u64,
    length: u64,
    marks: Vec<(u64, u64)>,
}

impl Default for Fingerprinter {
    fn default() -> Self {
        // Room for a prompt of 64 KiB.
        Fingerprinter { hash: 0, word: 0, length: 0, marks: Vec::with_capacity(64) }
    }
}

fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

impl Fingerprinter {
    pub fn feed(&mut self, text: &[u8]) {
        let to_boundary = (self.length.wrapping_neg() % 8) as usize;
        let (start, rest) = text.split_at(to_boundary.min(text.len()));
        start.iter().for_each(|&byte| self.feed_byte(byte));
        let (words, end) = rest.as_chunks();
        for &word in words {
            self.length += 8;
            self.absorb(u64::from_be_bytes(word));
        }
        end.iter().for_each(|&byte| self.feed_byte(byte));
    }

    fn feed_byte(&mut self, byte: u8) {
        self.word = self.word << 8 | u64::from(byte);
        self.length += 1;
        if self.length.is_multiple_of(8) {
            self.absorb(self.word);
        }
    }

    /// `word` is the eight bytes that end at `self.length`.
    fn absorb(&mut self, word: u64) {
        self.hash = mix(self.hash, word);
        if self.length.is_multiple_of(BLOCK_BYTES) {
            // Eight marks for each doubling in length, so that a long prompt costs few more.
            let spacing = 1 << self.length.ilog2() >> 3;
            if self.length & (spacing - 1) == 0 {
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
struct Bucket([(u32, u32); WAYS]);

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
            let bucket = &mut self.0[bucket].0;
            let place = bucket.iter().position(|&entry| entry == (tag, replica));
            bucket.copy_within(..place.unwrap_or(WAYS - 1), 1);
            bucket[0] = (tag, replica);
        }
    }

    /// The `eligible` replicas that hold the most of `prefix`; none if it makes no difference.
    pub fn holders(&self, prefix: &Prefix, eligible: impl Fn(u32) -> bool) -> Vec<u32> {
        // Touched in a loop with no branch, the buckets come from memory side by side.
        let touched = prefix.0.iter().map(|&(hash, _)| self.0[locate(hash).0].0[0].0);
        std::hint::black_box(touched.fold(0, u32::wrapping_add));
        let whole = prefix.0.last().map_or(0, |&(_, length)| length);
        let worthwhile = |&&(_, length): &&(u64, u64)| length * SMALLEST_SHARE >= whole;
        for &(hash, _) in prefix.0.iter().rev().take_while(worthwhile) {
            let (bucket, tag) = locate(hash);
            let entries = self.0[bucket].0.iter().filter(|entry| entry.0 == tag);
            if entries.clone().count() == WAYS {
                // So common that more replicas hold it than a bucket can name.
                break;
            }
            let holders: Vec<u32> =
                entries.map(|entry| entry.1).filter(|&replica| eligible(replica)).collect();
            if !holders.is_empty() {
                return holders;
            }
        }
        Vec::new()
    }
}
