//! Ids that must not be mistaken for one another.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub $number);

        impl $name {
            /// The id as an index into a table.
            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// An entry of a model's vocabulary.
    TokenId(u32)
}
id! {
    /// A page of a worker's KV pool.
    PageId(u32)
}
id! {
    /// A running sequence's place on the device, where its newest token stays between two steps.
    SlotId(u32)
}
id! {
    /// A place on the device that holds one adapter's weights.
    AdapterSlot(u32)
}
id! {
    /// One choice of one job inside an engine. Never reused.
    SequenceId(u64)
}
