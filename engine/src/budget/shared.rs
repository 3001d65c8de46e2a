//! Bytes that several queues hold, and that count against the budget once.

use std::ops::Deref;
use std::sync::Arc;

use super::Budget;

/// Each clone must be [`release`](Self::release)d, to keep the budget's count right.
#[derive(Clone, Debug)]
pub(crate) struct SharedBytes(Arc<Vec<u8>>);

impl SharedBytes {
    pub(crate) fn new(bytes: Vec<u8>, budget: &mut Budget) -> Self {
        budget.charge(0, bytes.len());
        Self(Arc::new(bytes))
    }

    pub(crate) fn release(self, budget: &mut Budget) {
        if let Some(bytes) = Arc::into_inner(self.0) {
            budget.charge(bytes.len(), 0);
        }
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}
