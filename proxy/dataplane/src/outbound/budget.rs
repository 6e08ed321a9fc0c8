//! Bounds how often a pod retries. Without a budget, retries would multiply the load of an outage.
//!
//! Each connection and each request deposits into it, and the stack's retry layer withdraws.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use dashmap::DashMap;
use foldhash::fast::RandomState;
use tower::retry::budget::{Budget, TpsBudget};

use crate::clock::Time;

/// How long a call counts towards the budget.
const WINDOW: Duration = Duration::from_secs(10);
/// A pod may always retry this often on one Service port.
const MIN_RETRIES_PER_SECOND: u32 = 100;
/// On top of that, it may retry this share of its calls.
const RETRY_RATIO: f32 = 0.2;

/// One pod's budget for each Service port, shared by the workers.
///
/// A port has one only while it has needed a retry lately, so most calls pay for none.
pub(crate) struct RetryBudgets {
    ports: DashMap<SocketAddr, PortBudget, RandomState>,
    /// Spares most calls the map's lock. If a sweep races a withdrawal, the next of either sets it right.
    has_any: AtomicBool,
}

struct PortBudget {
    budget: TpsBudget,
    used_at: Time,
}

impl RetryBudgets {
    pub(crate) fn new() -> Self {
        let ports = DashMap::with_hasher_and_shard_amount(RandomState::default(), 2);
        Self { ports, has_any: AtomicBool::new(false) }
    }

    /// Counts a call.
    pub(crate) fn deposit(&self, port: SocketAddr) {
        if self.has_any.load(Relaxed)
            && let Some(entry) = self.ports.get(&port)
        {
            entry.budget.deposit();
        }
    }

    /// Pays for one retry, and says whether there was enough.
    pub(crate) fn withdraw(&self, port: SocketAddr, now: Time) -> bool {
        let fresh = || PortBudget {
            budget: TpsBudget::new(WINDOW, MIN_RETRIES_PER_SECOND, RETRY_RATIO),
            used_at: now,
        };
        let mut entry = self.ports.entry(port).or_insert_with(fresh);
        self.has_any.store(true, Relaxed);
        entry.used_at = now;
        entry.budget.withdraw()
    }

    /// Forgets the budgets that have not been needed for a whole window.
    pub(crate) fn sweep(&self, now: Time) {
        self.ports.retain(|_, entry| now < entry.used_at + WINDOW.as_secs_f64());
        self.has_any.store(!self.ports.is_empty(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_add_to_a_budget_that_is_in_use_whether_or_not_it_has_been_swept() {
        let (budgets, port) = (RetryBudgets::new(), SocketAddr::from(([10, 0, 0, 1], 80)));
        let spend = || (0..10_000).take_while(|_| budgets.withdraw(port, 0.0)).count();
        let call = |times| (0..times).for_each(|_| budgets.deposit(port));
        assert!(spend() >= 1000);
        call(20_000);
        assert!(spend() >= 3000);
        budgets.sweep(1.0);
        call(20_000);
        assert!(spend() >= 3000);
    }
}
