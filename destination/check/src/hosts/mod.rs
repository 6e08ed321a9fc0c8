//! Lists of hosts outside the cluster: a plain list, hosts file, zone file or spreadsheet export.
//!
//! [`mod@file`] recognises the format and calls [`list`], [`zone`], [`table`] or [`json`]. Each gives [`host::Host`]s,
//! with the line that they came from.

pub(crate) mod columns;
pub(crate) mod file;
pub(crate) mod host;
pub(crate) mod item;
pub(crate) mod json;
pub(crate) mod list;
pub(crate) mod span;
pub(crate) mod table;
pub(crate) mod unparsed;
pub(crate) mod zone;

#[cfg(test)]
mod tests;
