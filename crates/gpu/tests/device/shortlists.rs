//! A shortlist is all of a row's tokens above its floor.

use dewar_formats::{Float, Matrix};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;

#[test]
fn a_shortlist_has_just_the_tokens_above_its_floor_and_none_if_a_logit_is_not_finite() {
    const WIDTH: usize = 20_007;
    const VOCAB: usize = 20_001;
    let mut table = floats(&mut Rng::with_seed(1), 6 * WIDTH, 9.0);
    table[WIDTH..2 * WIDTH].iter_mut().for_each(|logit| *logit -= 20.0);
    // Ties, a large value beyond the vocabulary, and each kind that is not finite.
    table[2 * WIDTH..3 * WIDTH].iter_mut().for_each(|logit| *logit = (*logit * 200.0).round());
    (table[VOCAB], table[3 * WIDTH + 5], table[4 * WIDTH + 2000], table[5 * WIDTH + VOCAB - 1]) =
        (99.0, f32::NAN, f32::NEG_INFINITY, f32::INFINITY);
    let mut program = Program::default();
    let logits = program.push(Op::Embed(Matrix::from_floats(Float::F32, WIDTH, Float::F32.encode(&table))));
    program.push(Op::SelectRows(logits));
    let limits = dewar_gpu::Limits { rows: 6, outputs: 6, ..crate::LIMITS };
    let mut gpu = dewar_gpu::Gpu::new(&program, crate::devices()[0].clone(), limits, 0).unwrap();

    let segments = [Segment::chain(&[0, 1, 2, 3, 4, 5], 0, &[PageId(0)], RecurrentSlot(0), 6)];
    let found = gpu.run_shortlisted(None, Step { segments: &segments }, VOCAB).unwrap();
    for (index, (Shortlist { mut tokens, floor, extra }, row)) in found.into_iter().zip(table.chunks(WIDTH)).enumerate()
    {
        tokens.sort_by_key(|&(token, _)| token);
        let above = (0..).zip(row[..VOCAB].iter().copied()).filter(|&(_, logit)| logit > floor);
        assert_eq!((&tokens, &extra[..]), (&above.collect(), &row[VOCAB..]));
        assert!(if index < 3 { tokens.len() >= 20 } else { tokens.is_empty() }, "row {index} has {}", tokens.len());
    }
    assert!(gpu.whole_row(1).unwrap() == &table[WIDTH..2 * WIDTH]);
}

#[test]
fn a_vocabulary_that_is_wider_than_the_head_stops_at_the_end_of_each_row() {
    const WIDTH: usize = 320;
    // The first row would take the second's larger logits if it read on.
    let table = Vec::from_iter((0..2 * WIDTH).map(|index| index as f32));
    let mut program = Program::default();
    let logits = program.push(Op::Embed(Matrix::from_floats(Float::F32, WIDTH, Float::F32.encode(&table))));
    program.push(Op::SelectRows(logits));
    let limits = dewar_gpu::Limits { rows: 2, outputs: 2, ..crate::LIMITS };
    let mut gpu = dewar_gpu::Gpu::new(&program, crate::devices()[0].clone(), limits, 0).unwrap();

    let segments = [Segment::chain(&[0, 1], 0, &[PageId(0)], RecurrentSlot(0), 2)];
    let step = Step { segments: &segments };
    for is_in_a_pipeline in [false, true] {
        if is_in_a_pipeline {
            gpu.begin(step, 2 * WIDTH).unwrap();
        }
        let found = gpu.run_shortlisted(None, step, 2 * WIDTH).unwrap();
        let best = found.iter().map(|row| *row.tokens.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap());
        assert_eq!(Vec::from_iter(best), [(319, 319.0), (319, 639.0)]);
    }
}
