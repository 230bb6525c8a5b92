//! The hash of the data path.

pub(crate) const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Multiplies, and folds the high half of the product into the low.
#[inline(always)]
pub fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}
