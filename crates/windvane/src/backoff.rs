use std::time::Duration;

/// Delays that double from `first` to `last`.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub last: Duration,
}

impl Backoff {
    /// The delay after this many failures in a row.
    pub fn delay(self, failures: u32) -> Duration {
        jitter(self.first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(self.last))
    }
}

/// Up to a fifth shorter, so that what failed together does not return together.
pub(crate) fn jitter(delay: Duration) -> Duration {
    delay.mul_f64(1.0 - fastrand::f64() / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_last() {
        let backoff = Backoff { first: Duration::from_secs(10), last: Duration::from_secs(50) };
        for (failures, most) in [(1, 10), (2, 20), (3, 40), (4, 50), (u32::MAX, 50)] {
            assert!((most * 4 / 5..=most).contains(&backoff.delay(failures).as_secs()), "{failures}");
        }
    }
}
