//! Text to tokens, and back.

use std::path::Path;

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub struct Vocabulary(Tokenizer);

impl Vocabulary {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |why| anyhow!("cannot read {path:?} as a tokenizer: {why}");
        let mut tokenizer = Tokenizer::from_file(path).map_err(refuse)?;
        // Settings that were saved for training would change the prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(refuse)?;
        Ok(Self(tokenizer))
    }

    /// A token for each byte, and then made-up words, to `len` in all.
    pub fn seeded(len: u32) -> Result<Self> {
        let mut bytes = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
        bytes.sort();
        let syllable = |n: usize| [b"bcdfghjklmnpqrstvwxz"[n % 20], b"aeiou"[n / 20 % 5]];
        let letters = |n: usize| [n, n / 100, n / 10_000].into_iter().flat_map(syllable);
        // A byte-level vocabulary writes a space as Ġ.
        let word = |n| format!("Ġ{}", String::from_iter(letters(n).map(char::from)));
        let tokens: Vocab = bytes.into_iter().chain((0..).map(word)).zip(0..len).collect();
        let model = BPE::builder().vocab_and_merges(tokens, Vec::new()).build();
        let mut tokenizer = Tokenizer::new(model.map_err(anyhow::Error::from_boxed)?);
        let level = ByteLevel::default().add_prefix_space(false);
        tokenizer.with_pre_tokenizer(Some(level)).with_decoder(Some(level));
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode(text, true).map_err(anyhow::Error::from_boxed)?.get_ids().into())
    }

    /// Leaves out special tokens, such as the end of the text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(anyhow::Error::from_boxed)
    }
}

/// Decodes tokens as they come. A token is some bytes, which may end inside a character.
pub struct Decoder<'a> {
    vocabulary: &'a Vocabulary,
    held: Vec<u32>,
}

impl<'a> Decoder<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, held: Vec::new() }
    }

    /// The text that is new, which is none while a character is unfinished.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.held.push(token);
        let text = self.vocabulary.decode(&self.held)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.held.clear();
        Ok(text)
    }

    /// The text that was still held back.
    pub fn finish(self) -> Result<String> {
        self.vocabulary.decode(&self.held)
    }
}
