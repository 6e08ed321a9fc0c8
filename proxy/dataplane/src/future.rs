//! Boxes the futures that are made for every request.

use std::pin::Pin;

/// Like `Box::pin(make())`. That builds the future on the stack and copies it, though all but its arguments
/// are still unset. With the memory there first, the compiler writes only those.
#[inline(always)]
pub(crate) fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}
