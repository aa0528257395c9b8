//! A request's images: their tokens in prefix cache keys, and the encoding of each just before its prefill.

use std::ops::Range;
use std::sync::Arc;

use dewar_program::{Image, ImageSpan, ImageStyle};

use super::vision::{Pending, VisionWorker};
use crate::Failure;
use crate::key::Key;

/// This bit keeps a hashed token apart from every real token id.
const NO_TOKEN: u32 = 1 << 31;

pub struct Images {
    images: Vec<Arc<Image>>,
    pub image_spans: Vec<ImageSpan>,
    identity: Option<Pending<[u8; 32]>>,
    /// The image that was last sent to the vision worker, by index, and its embeddings.
    pending_encode: Option<(usize, Pending<Arc<[f32]>>)>,
}

impl Images {
    pub fn new(placed: Vec<(usize, Arc<Image>)>) -> Self {
        let image_span = |(start, image): (usize, Arc<Image>)| {
            (ImageSpan { start, grid: image.grid, style: ImageStyle::default(), rows: None }, image)
        };
        let (image_spans, images) = placed.into_iter().map(image_span).unzip();
        Self { images, image_spans, identity: None, pending_encode: None }
    }

    /// The tokens for cache keys: each image's placeholders are replaced by a hash of its pixels and the tower. Returns
    /// `None` until the vision worker has identified the tower.
    ///
    /// The token that opens an image is replaced too. It follows from the image's digest, so this safely adds bits of
    /// hash.
    pub fn key_tokens(&mut self, tokens: &[u32], vision_worker: &VisionWorker) -> Result<Option<Vec<u32>>, Failure> {
        let Some(identity) = self.identity.get_or_insert_with(|| vision_worker.identity()).get() else {
            return Ok(None);
        };
        let (identity, mut key_tokens) = (identity.clone()?, tokens.to_vec());
        for (image_span, image) in self.image_spans.iter_mut().zip(&self.images) {
            image_span.style = vision_worker.style;
            let mut hash = blake3::Hasher::new_keyed(&identity).update(&image.digest).finalize_xof();
            for token in &mut key_tokens[image_span.start - 1..image_span.positions().end] {
                let mut bytes = [0; 4];
                hash.fill(&mut bytes);
                *token = u32::from_le_bytes(bytes) | NO_TOKEN;
            }
        }
        Ok(Some(key_tokens))
    }

    /// The positions of the first image that ends after `position`, if its tokens must all be in one step.
    pub fn indivisible_from(&self, position: usize) -> Option<Range<usize>> {
        let next = self.image_spans.iter().find(|image_span| position < image_span.positions().end)?;
        (next.style == ImageStyle::Bidirectional).then(|| next.positions())
    }

    /// The position up to which prefill can run. Only the next image's embeddings are held.
    pub fn ready_until(
        &mut self,
        computed: usize,
        salt_hash: Key,
        vision_worker: &VisionWorker,
    ) -> Result<usize, Failure> {
        let next = self.image_spans.partition_point(|image_span| image_span.positions().end <= computed);
        self.image_spans
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| *index != next)
            .for_each(|(_, image_span)| image_span.rows = None);
        self.pending_encode.take_if(|(index, _)| *index != next);
        let Some(image_span) = self.image_spans.get_mut(next) else { return Ok(usize::MAX) };
        let (_, pending) = self
            .pending_encode
            .get_or_insert_with(|| (next, vision_worker.encode(salt_hash, self.images[next].clone())));
        let Some(rows) = pending.get() else { return Ok(image_span.start.max(computed)) };
        image_span.rows = Some(rows.clone()?);
        Ok(self.image_spans.get(next + 1).map_or(usize::MAX, |after| after.start))
    }

    /// Frees the embeddings of a preempted request.
    pub fn drop_embeddings(&mut self) {
        self.pending_encode = None;
        self.image_spans.iter_mut().for_each(|image_span| image_span.rows = None);
    }
}
