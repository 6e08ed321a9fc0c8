//! The path templates that one pod has lately called, on one worker. A request then needs no allocation for its own.

use std::sync::Arc;

use foldhash::HashSet;
use rhumb_traffic::path_template;

/// A scan has endless paths. Those beyond this many go unnamed until the next sweep.
const MAX_TEMPLATES: usize = 128;

#[derive(Default)]
pub(crate) struct PathTemplates {
    known: HashSet<Arc<str>>,
    scratch: Vec<u8>,
}

impl PathTemplates {
    pub(crate) fn of(&mut self, method: &[u8], target: &[u8]) -> Option<Arc<str>> {
        self.scratch.clear();
        path_template(method, target, &mut self.scratch);
        let template = str::from_utf8(&self.scratch).ok()?;
        self.known.get(template).cloned().or_else(|| {
            let new = (self.known.len() < MAX_TEMPLATES).then(|| Arc::<str>::from(template))?;
            self.known.insert(new.clone());
            Some(new)
        })
    }

    /// Makes room, if there is none.
    pub(crate) fn sweep(&mut self) {
        if self.known.len() >= MAX_TEMPLATES {
            self.known.clear();
        }
    }
}
