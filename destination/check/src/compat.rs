//! The names that release 0.1.0 had for items that have since been renamed. Nothing in rhumb uses them.

/// The released name of [`crate::inventory::Inventory`].
#[deprecated(note = "renamed to `Inventory`")]
pub type Survey = crate::inventory::Inventory;

/// The released name of [`crate::pluralize`].
#[deprecated(note = "renamed to `pluralize`")]
pub fn counted(count: usize, noun: &str) -> String {
    crate::format::pluralize(count, noun)
}
