//! Times and sizes that several cases take.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use rhumb_sandbox::{Process, Result};

const TIMEOUT: Duration = Duration::from_secs(120);

/// Makes a change, and returns the milliseconds until `done`.
pub fn time_until(
    change: impl FnOnce() -> Result<()>,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<f64> {
    let start = Instant::now();
    change()?;
    while !done()? {
        if start.elapsed() > TIMEOUT {
            return Err("a change had no effect".into());
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(milliseconds(start.elapsed()))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * fraction) as usize).min(values.len() - 1)]
}

pub fn resident_mebibytes(process: &Process) -> Result<f64> {
    Ok(process.resident()? as f64 / f64::from(1 << 20))
}

/// The most that has been resident so far.
pub fn peak_mebibytes(process: &Process) -> Result<f64> {
    mebibytes(&fs::read_to_string(format!("/proc/{}/status", process.0.id()))?, "VmHWM:")
}

/// What the whole machine's kernel has allocated for itself.
pub fn kernel_mebibytes() -> Result<f64> {
    let all = fs::read_to_string("/proc/meminfo")?;
    ["\nSlab:", "VmallocUsed:", "Percpu:"].into_iter().map(|field| mebibytes(&all, field)).sum()
}

fn mebibytes(text: &str, field: &str) -> Result<f64> {
    let value = text.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(value.ok_or("no such field")?.parse::<f64>()? / 1024.0)
}
