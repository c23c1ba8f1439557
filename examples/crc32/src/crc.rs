//! The arithmetic of zlib's CRC-32: polynomials over GF(2), with x⁰ in the top bit.
//!
//! The checksum is linear. So the device can fold any run of words into one word that stands for
//! it, and the host can append that word to what came before, given only the run's length.

const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

pub fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for power in 0..32 {
        product ^= b * (a >> (31 - power) & 1);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// The factor that moves a value past so many bytes: x to the power of their bits.
pub fn shift(bytes: usize) -> u32 {
    (0..usize::BITS - bytes.leading_zeros()).rev().fold(ONE, |power, bit| {
        multiply(multiply(power, power), if bytes >> bit & 1 == 1 { ONE >> 8 } else { ONE })
    })
}

/// The checksum of the data so far.
#[derive(Clone, Copy, Default)]
pub struct Crc(pub u32);

impl Crc {
    /// Appends `count` words that fold to `folded`.
    pub(crate) fn append_words(&mut self, folded: u32, count: usize) {
        self.0 = !(multiply(!self.0, shift(4 * count)) ^ multiply(folded, shift(4)));
    }

    pub(crate) fn append_byte(&mut self, byte: u8) {
        self.0 = !multiply(!self.0 ^ u32::from(byte), shift(1));
    }
}
