//! A request's pictures: how the caches name them, and which is ready to be read.

use std::sync::Arc;

use dewar_program::{Picture, Sight};

use super::eyes::{Eyes, Pending};
use crate::Failure;
use crate::cache::Key;

/// No vocabulary reaches it.
const NO_TOKEN: u32 = 1 << 31;

pub struct Pictures {
    pictures: Vec<Arc<Picture>>,
    pub sights: Vec<Sight>,
    identity: Option<Pending<[u8; 32]>>,
    /// With the picture's index.
    asked: Option<(usize, Pending<Arc<[f32]>>)>,
}

impl Pictures {
    pub fn new(placed: Vec<(usize, Arc<Picture>)>) -> Self {
        let sight =
            |(start, picture): (usize, Arc<Picture>)| (Sight { start, grid: picture.grid, rows: None }, picture);
        let (sights, pictures) = placed.into_iter().map(sight).unzip();
        Self { pictures, sights, identity: None, asked: None }
    }

    /// The tokens, with a hash of each picture and of the tower in place of its own. `None` until the tower is known.
    ///
    /// The token that opens a picture is replaced too. Its state is the same for all, so it adds bits at no risk.
    pub fn name(&mut self, tokens: &[u32], eyes: &Eyes) -> Result<Option<Vec<u32>>, Failure> {
        let Some(identity) = self.identity.get_or_insert_with(|| eyes.identity()).get() else { return Ok(None) };
        let (identity, mut names) = (identity.clone()?, tokens.to_vec());
        for (sight, picture) in self.sights.iter().zip(&self.pictures) {
            let mut hash = blake3::Hasher::new_keyed(&identity).update(&picture.digest).finalize_xof();
            for name in &mut names[sight.start - 1..sight.positions().end] {
                let mut bytes = [0; 4];
                hash.fill(&mut bytes);
                *name = u32::from_le_bytes(bytes) | NO_TOKEN;
            }
        }
        Ok(Some(names))
    }

    /// The position before which tokens can run. Only the next picture's rows are held.
    pub fn ready_until(&mut self, computed: usize, root: Key, eyes: &Eyes) -> Result<usize, Failure> {
        let next = self.sights.partition_point(|sight| sight.positions().end <= computed);
        self.sights.iter_mut().enumerate().filter(|(index, _)| *index != next).for_each(|(_, sight)| sight.rows = None);
        self.asked.take_if(|(index, _)| *index != next);
        let Some(sight) = self.sights.get_mut(next) else { return Ok(usize::MAX) };
        let (_, pending) = self.asked.get_or_insert_with(|| (next, eyes.encode(root, self.pictures[next].clone())));
        let Some(rows) = pending.get() else { return Ok(sight.start.max(computed)) };
        sight.rows = Some(rows.clone()?);
        Ok(self.sights.get(next + 1).map_or(usize::MAX, |after| after.start))
    }

    /// For a request that goes back to wait.
    pub fn let_go(&mut self) {
        self.asked = None;
        self.sights.iter_mut().for_each(|sight| sight.rows = None);
    }
}
