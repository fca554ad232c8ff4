//! The integer types that ids are stored in.

/// The caller picks one that holds all of a tokenizer's ids.
pub trait Id: Copy + PartialEq + Send {
    fn narrow(id: u32) -> Self;

    #[inline(always)]
    fn extend(stored: &mut Vec<Self>, ids: &[u32]) {
        stored.extend(ids.iter().map(|&id| Self::narrow(id)));
    }
}

impl Id for u16 {
    fn narrow(id: u32) -> Self {
        id as u16
    }
}

impl Id for u32 {
    fn narrow(id: u32) -> Self {
        id
    }
}
