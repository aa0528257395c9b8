//! A request's images: how the caches name them, and which is ready to be read.

use std::sync::Arc;

use dewar_program::{Image, ImageSpan};

use super::eyes::{Eyes, Pending};
use crate::Failure;
use crate::key::Key;

/// No vocabulary reaches it.
const NO_TOKEN: u32 = 1 << 31;

pub struct Images {
    images: Vec<Arc<Image>>,
    pub image_spans: Vec<ImageSpan>,
    identity: Option<Pending<[u8; 32]>>,
    /// With the image's index.
    asked: Option<(usize, Pending<Arc<[f32]>>)>,
}

impl Images {
    pub fn new(placed: Vec<(usize, Arc<Image>)>) -> Self {
        let image_span =
            |(start, image): (usize, Arc<Image>)| (ImageSpan { start, grid: image.grid, rows: None }, image);
        let (image_spans, images) = placed.into_iter().map(image_span).unzip();
        Self { images, image_spans, identity: None, asked: None }
    }

    /// The tokens, with a hash of each image and of the tower in place of its own. `None` until the tower is known.
    ///
    /// The token that opens an image is replaced too. Its state is the same for all, so it adds bits at no risk.
    pub fn name(&mut self, tokens: &[u32], eyes: &Eyes) -> Result<Option<Vec<u32>>, Failure> {
        let Some(identity) = self.identity.get_or_insert_with(|| eyes.identity()).get() else { return Ok(None) };
        let (identity, mut names) = (identity.clone()?, tokens.to_vec());
        for (image_span, image) in self.image_spans.iter().zip(&self.images) {
            let mut hash = blake3::Hasher::new_keyed(&identity).update(&image.digest).finalize_xof();
            for name in &mut names[image_span.start - 1..image_span.positions().end] {
                let mut bytes = [0; 4];
                hash.fill(&mut bytes);
                *name = u32::from_le_bytes(bytes) | NO_TOKEN;
            }
        }
        Ok(Some(names))
    }

    /// The position before which tokens can run. Only the next image's rows are held.
    pub fn ready_until(&mut self, computed: usize, root: Key, eyes: &Eyes) -> Result<usize, Failure> {
        let next = self.image_spans.partition_point(|image_span| image_span.positions().end <= computed);
        self.image_spans
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| *index != next)
            .for_each(|(_, image_span)| image_span.rows = None);
        self.asked.take_if(|(index, _)| *index != next);
        let Some(image_span) = self.image_spans.get_mut(next) else { return Ok(usize::MAX) };
        let (_, pending) = self.asked.get_or_insert_with(|| (next, eyes.encode(root, self.images[next].clone())));
        let Some(rows) = pending.get() else { return Ok(image_span.start.max(computed)) };
        image_span.rows = Some(rows.clone()?);
        Ok(self.image_spans.get(next + 1).map_or(usize::MAX, |after| after.start))
    }

    /// For a request that goes back to wait.
    pub fn let_go(&mut self) {
        self.asked = None;
        self.image_spans.iter_mut().for_each(|image_span| image_span.rows = None);
    }
}
