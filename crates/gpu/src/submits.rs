//! Cuts a step into submissions by counted work. A driver resets a GPU that spends about two seconds on one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::plan::{Dispatch, Work};
use crate::tables::Counts;

const SUBMIT_TIME: Duration = Duration::from_millis(100);
/// What the slowest built-in GPUs do in that time.
const UNTIMED_WORK: usize = 1 << 32;
const LEAST_WORK: usize = 1 << 28;
/// The first submission ends here, so that the device works while the rest is encoded.
const FIRST_LAUNCHES: usize = 48;

/// A launch, or those of its workgroups from `first_y` on.
pub struct Piece {
    pub dispatch: usize,
    pub launch: usize,
    pub grid: [usize; 3],
    pub first_y: usize,
    pub work: Work,
}

/// There is always one submission. Only one with a single line of a grid has more than `most_work`.
pub fn cut<'a>(dispatches: impl Iterator<Item = &'a Dispatch>, counts: &Counts, most_work: usize) -> Vec<Vec<Piece>> {
    let (mut submits, mut open, mut held) = (Vec::new(), Vec::new(), 0);
    for (dispatch, Dispatch { launches, .. }) in dispatches.enumerate() {
        for (index, launch) in launches.iter().enumerate() {
            let [x, lines, z] = (launch.grid)(counts);
            if x == 0 || lines == 0 || z == 0 {
                continue;
            }
            if submits.is_empty() && open.len() == FIRST_LAUNCHES {
                submits.push(std::mem::take(&mut open));
                held = 0;
            }
            let from = |first_y| Piece {
                dispatch,
                launch: index,
                grid: [x, lines - first_y, z],
                first_y,
                work: Work::default(),
            };
            let mut piece = from(0);
            for (y, work) in launch.work.iter().flat_map(|work| (0..lines).map(|y| (y, work(counts, y)))) {
                if held > 0 && work.total() > 0 && held + work.total() > most_work {
                    piece.grid[1] = y - piece.first_y;
                    open.extend(Some(std::mem::replace(&mut piece, from(y))).filter(|piece| piece.grid[1] > 0));
                    submits.push(std::mem::take(&mut open));
                    held = 0;
                }
                (piece.work, held) = (piece.work + work, held + work.total());
            }
            open.push(piece);
        }
    }
    submits.push(open);
    submits
}

/// The work that a device does in `SUBMIT_TIME`, learned from its steps.
pub struct Pace(AtomicUsize);

impl Default for Pace {
    fn default() -> Self {
        Self(UNTIMED_WORK.into())
    }
}

impl Pace {
    pub fn most_work(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self, most_work: usize) {
        self.0.store(most_work, Ordering::Relaxed);
    }

    pub fn observe(&self, work: usize, elapsed: Duration) {
        let (known, seen) = (self.most_work(), (work as f64 * SUBMIT_TIME.div_duration_f64(elapsed)) as usize);
        // A small step's time is mostly overhead, so it cannot show that the device is slower. Nor can one pause.
        let least = if work < known { known } else { (known / 4).max(LEAST_WORK) };
        self.set(seen.max(least));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Launch;
    use crate::shader::Shader;

    #[test]
    fn every_line_runs_once_in_order_and_no_submission_is_too_long() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let lines: Vec<Vec<usize>> = (0..rng.usize(..80))
                .map(|_| (0..rng.usize(..6)).map(|_| rng.usize(..3) * rng.usize(..70)).collect())
                .collect();
            let dispatch = |works: &Vec<usize>| {
                let (works, len) = (works.clone(), works.len());
                let launch = Launch::new(Shader::new(Vec::new()), move |_| [2, len, 3]);
                let launch = launch.counted(move |_, y| Work { arithmetic: works[y], ..Work::default() });
                Dispatch { launches: vec![launch], ..Dispatch::default() }
            };
            let (dispatches, most): (Vec<_>, _) = (lines.iter().map(dispatch).collect(), rng.usize(50..4000));
            let mut found = vec![Vec::<usize>::new(); lines.len()];
            for submit in cut(dispatches.iter(), &Counts::of_rows(1), most) {
                let mut works = Vec::<usize>::new();
                for Piece { dispatch, grid, first_y, .. } in submit {
                    assert!(found[dispatch].len() == first_y && grid[1] > 0 && [grid[0], grid[2]] == [2, 3]);
                    assert!(found[dispatch + 1..].iter().all(Vec::is_empty));
                    found[dispatch].extend(&lines[dispatch][first_y..][..grid[1]]);
                    works.extend(lines[dispatch][first_y..][..grid[1]].iter().filter(|&&work| work > 0));
                }
                assert!(works.len() == 1 || works.iter().copied().sum::<usize>() <= most, "{works:?} of {most}");
            }
            assert_eq!(found, lines);
        }
    }

    #[test]
    fn the_pace_follows_long_steps_and_is_not_lowered_by_short_ones() {
        let pace = Pace::default();
        let after = |work, milliseconds| {
            pace.observe(work, Duration::from_millis(milliseconds));
            pace.most_work()
        };
        assert_eq!([after(1 << 20, 100), after(1 << 42, 400), after(1 << 30, 100)], [1 << 32, 1 << 40, 1 << 40]);
        assert_eq!([after(1 << 42, 800), after(1 << 42, 1 << 20)], [1 << 39, 1 << 37]);
    }
}
