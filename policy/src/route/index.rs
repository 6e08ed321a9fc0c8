//! Finds the match that takes a request, in a time that does not grow with the number of rules.
//!
//! Every match has a rank, by the specification's precedence. It is filed in a tree of path segments, under as
//! much of its path as is fixed, and there under one header or query value that it requires. A lookup
//! tries only the matches that are filed along the request's own path and values.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;

use super::{
    matches::{PathMatch, RouteMatch, ValueSource},
    request::RequestHead,
};

/// The matches of a list of rules.
#[derive(Debug, Default)]
pub struct MatchIndex {
    /// Each with the position of its rule, the first in precedence first. A rank is a position in this.
    ranked: Vec<(usize, Arc<RouteMatch>)>,
    root: Segment,
}

#[derive(Debug, Default)]
struct Segment {
    children: HashMap<Box<[u8]>, Self>,
    /// The matches that a path through this segment may meet.
    passing: Candidates,
    /// The matches that only a path which ends here may meet.
    ending: Candidates,
}

/// Each list of ranks is in order.
#[derive(Debug, Default)]
struct Candidates {
    for_any_value: Vec<usize>,
    by_value: Vec<(ValueSource, RanksByValue)>,
}

type RanksByValue = HashMap<Box<[u8]>, Vec<usize>>;

impl MatchIndex {
    /// Takes the matches of each rule. Between equal matches, the earlier rule wins.
    pub fn new<'a>(rules: impl Iterator<Item = &'a [Arc<RouteMatch>]>) -> Self {
        let numbered = rules.enumerate();
        let mut ranked: Vec<_> = numbered
            .flat_map(|(rule, matches)| matches.iter().map(move |one| (rule, one.clone())))
            .collect();
        ranked.sort_by_cached_key(|(_, one)| Reverse(one.precedence()));
        let mut root = Segment::default();
        for (rank, (_, one)) in ranked.iter().enumerate() {
            let (fixed, is_whole) = fixed_part(&one.path);
            let segment = segments(&fixed)
                .fold(&mut root, |parent, name| parent.children.entry(name.into()).or_default());
            let candidates = if is_whole { &mut segment.ending } else { &mut segment.passing };
            candidates.add(rank, one);
        }
        Self { ranked, root }
    }

    /// The position of the rule that takes a request, and the match by which it does.
    pub fn find(&self, request: &RequestHead<'_>) -> Option<(usize, &RouteMatch)> {
        let mut best = self.ranked.len();
        let mut consider = |candidates: &Candidates| {
            for ranks in candidates.lists_for(request) {
                let mut better = ranks.iter().copied().take_while(|rank| *rank < best);
                best = better.find(|rank| self.ranked[*rank].1.matches(request)).unwrap_or(best);
            }
        };
        let (mut names, mut next) = (segments(request.path()), Some(&self.root));
        while let Some(segment) = next {
            consider(&segment.passing);
            let Some(name) = names.next() else {
                consider(&segment.ending);
                break;
            };
            next = segment.children.get(name);
        }
        self.ranked.get(best).map(|(rule, one)| (*rule, &**one))
    }
}

impl Candidates {
    fn add(&mut self, rank: usize, one: &RouteMatch) {
        let Some(required) = one.values.iter().find(|value| value.pattern.is_exact()) else {
            return self.for_any_value.push(rank);
        };
        let known = self.by_value.iter().position(|(source, _)| *source == required.source);
        let (_, ranks) = match known {
            Some(position) => &mut self.by_value[position],
            None => self.by_value.push_mut((required.source.clone(), HashMap::default())),
        };
        ranks.entry(required.pattern.text.as_bytes().into()).or_default().push(rank);
    }

    fn lists_for(&self, request: &RequestHead<'_>) -> impl Iterator<Item = &Vec<usize>> {
        let by_value = self.by_value.iter();
        let found = by_value.filter_map(|(source, ranks)| ranks.get(&*source.value(request)?));
        found.chain([&self.for_any_value])
    }
}

/// The segments that every matching path starts with, and whether they are all of it.
fn fixed_part(path: &PathMatch) -> (Vec<u8>, bool) {
    match path {
        PathMatch::Prefix(prefix) => (prefix.clone().into(), false),
        PathMatch::Whole(path) if path.is_exact() => (path.text.clone().into(), true),
        PathMatch::Whole(path) => {
            let start = &path.literal_start;
            let last_slash = start.iter().rposition(|byte| *byte == b'/');
            (start[..last_slash.unwrap_or_default()].into(), false)
        }
        PathMatch::Grpc { service, method } => {
            let parts = [service, method].into_iter();
            let exact = parts.map_while(|part| part.as_ref().filter(|part| part.is_exact()));
            (exact.flat_map(|part| format!("/{}", part.text).into_bytes()).collect(), false)
        }
    }
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').skip(1)
}
