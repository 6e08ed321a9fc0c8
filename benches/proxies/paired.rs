//! Runs the contenders of one case side by side.

use rhumb_sandbox::Result;

use crate::results::{Sample, Series};

/// Runs each contender once in each round, in a shuffled order that is the same every time.
pub fn paired<T>(
    rounds: u32,
    contenders: &[T],
    name: impl Fn(&T) -> &'static str,
    run: impl Fn(&T) -> Result<Sample>,
) -> Result<Vec<Series>> {
    let empty = |contender| Series { contender: name(contender).into(), rounds: Vec::new() };
    let mut series: Vec<_> = contenders.iter().map(empty).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut order: Vec<_> = (0..contenders.len()).collect();
    for _ in 0..rounds {
        rng.shuffle(&mut order);
        for &i in &order {
            let sample =
                run(&contenders[i]).map_err(|error| format!("{}: {error}", series[i].contender))?;
            series[i].rounds.push(sample);
        }
    }
    Ok(series)
}
