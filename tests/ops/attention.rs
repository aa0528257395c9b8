use dewar_formats::{Float, Matrix};
use dewar_program::*;
use fastrand::Rng;

use crate::executors;
use crate::support::*;

#[test]
fn attention() {
    let rng = &mut Rng::with_seed(8);
    // The chunks start and end inside pages and on their edges, and cross two boundaries between KV splits.
    let chunks = [1, 2, 29, 32, 3, 188, 1, 1, 250, 7, 5, 21];
    for (heads, kv_heads, head_dim, window) in
        [(2, 2, 64, None), (6, 2, 7, None), (7, 1, 80, None), (2, 1, 32, Some(3)), (2, 1, 32, Some(260))]
    {
        let mask = Mask { window, ..Mask::default() };
        check(&chunks, |program| {
            let [queries, keys, values] =
                [heads, kv_heads, kv_heads].map(|heads| input(program, rng, heads * head_dim, 2.0));
            let (shape, sinks) = (
                Attention::new(heads, kv_heads, head_dim).masked(mask),
                (head_dim < 64).then(|| floats(rng, heads, 6.0)),
            );
            Op::Attention { queries, keys, values, shape, sinks, top_blocks: None }
        });
    }
}

/// Gemma 4's full layers have heads of 512.
#[test]
fn attention_with_wide_heads() {
    let rng = &mut Rng::with_seed(19);
    check(&[1, 34, 3, 1], |program| {
        Op::attention([4, 2, 2].map(|heads| input(program, rng, heads * 512, 1.0)), Attention::new(4, 2, 512))
    });
}

#[test]
fn latent_attention() {
    let rng = &mut Rng::with_seed(20);
    for (heads, start, dim, chunks) in [(5, 64, 576, &[1, 34, 3, 1][..]), (3, 8, 43, &[2, 250, 1, 30, 1])] {
        check(chunks, |program| {
            let [queries, keys] = [heads, 1].map(|heads| input(program, rng, heads * dim, 1.0));
            Op::attention(
                [queries, keys, keys],
                Attention { latent_start: Some(start), ..Attention::new(heads, 1, dim) },
            )
        });
    }
}

/// Each step's window pages before its window are discarded, or belong to another sequence that has NaNs.
#[test]
fn a_sliding_layer_reads_no_page_before_its_window() {
    const WINDOW: usize = 70;
    let rng = &mut Rng::with_seed(21);
    let shape = Attention::new(2, 1, 32).masked(Mask { window: Some(WINDOW), ..Mask::default() });
    let program = program(|program| Op::attention([64, 32, 32].map(|width| input(program, rng, width, 2.0)), shape));
    let (tokens, chunks) = (Vec::from_iter(0..TOKENS as u32), [130, 1, 29, 33, 70, 1, 1, 60]);
    let pages = Vec::from_iter((0..TOKENS.div_ceil(PAGE_TOKENS)).map(PageId));
    for (name, mut executor) in executors(&program) {
        let (expected, mut found) = (run(&mut *executor, &chunks), Vec::<f32>::new());
        for len in chunks {
            let start = found.len() / 64;
            let gone = &pages[..first_window_page(start, WINDOW)];
            gone.iter().for_each(|&page| executor.discard(StateId::WindowPage(page)));
            let spoiled = Vec::from_iter(gone.iter().step_by(2).map(|&page| StateId::WindowPage(page)));
            executor.import(&spoiled, &|_, bytes| bytes.fill(0xFF)).unwrap();
            let segment = Segment::chain(&tokens[start..start + len], start, &pages, RecurrentSlot(1), len);
            found.extend(executor.run(Step { segments: &[segment] }).unwrap().rows().flatten());
        }
        assert!(found == expected, "{name}");
    }
}

#[test]
fn sparse_attention() {
    let rng = &mut Rng::with_seed(14);
    for (block, budget, skipped) in [(4, 70, 0), (4, 3, 1), (16, 2, 0), (1, 5, 0)] {
        let (indexer, shape) = (Indexer { dim: 20, block, budget, skipped }, Attention::new(4, 2, 40));
        check(&[1, 2, 29, 32, 3, 188, 1, 1, 100, 7], |program| {
            let [queries, keys] = [60, 20].map(|width| input(program, rng, width, 1.0));
            let top_blocks = Some((program.push(Op::Indexer { queries, keys, indexer }), indexer));
            let [queries, keys, values] = [160, 80, 80].map(|width| input(program, rng, width, 2.0));
            Op::Attention { queries, keys, values, shape, sinks: None, top_blocks }
        });
    }
}

/// Keys beyond 2,048 come round to the first of a GPU's splits again.
#[test]
fn attention_over_many_keys() {
    let rng = &mut Rng::with_seed(17);
    let shape = Attention::new(2, 1, 8);
    check(&[590, 590, 590, 400, 9, 1], |program| {
        Op::attention([16, 8, 8].map(|width| input(program, rng, width, 2.0)), shape)
    });
}

#[test]
fn a_nan_value_reaches_later_rows_and_no_earlier_one() {
    check_nan(executors);
}

pub fn check_nan(start: impl Fn(&Program) -> Vec<(String, Box<dyn Executor>)>) {
    let rng = &mut Rng::with_seed(11);
    let mut table = floats(rng, 6 * 32, 1.0);
    table[3 * 32 + 5] = f32::NAN;
    for latent_start in [None, Some(4)] {
        let program = program(|program| {
            let [queries, keys] = [0, 1].map(|_| input(program, rng, 32, 1.0));
            let values = program.push(Op::Embed(Matrix::from_floats(Float::F32, 32, Float::F32.encode(&table))));
            let shape = Attention { latent_start, ..Attention::new(1, 1, 32) };
            Op::attention([queries, latent_start.map_or(keys, |_| values), values], shape)
        });
        for (name, mut executor) in start(&program) {
            let found = run(&mut *executor, &[6]);
            let spoiled: Vec<_> = found.chunks(32).map(|row| row.iter().any(|value| value.is_nan())).collect();
            assert_eq!(spoiled, [false, false, false, true, true, true], "{name}");
        }
    }
}

#[test]
fn a_snapshot_stays_as_it_was_and_a_reused_page_keeps_nothing() {
    let program = program(|program| {
        let [queries, keys, values] = [0, 1, 2].map(|seed| input(program, &mut Rng::with_seed(seed), 32, 1.0));
        Op::attention([queries, keys, values], Attention::new(1, 1, 32))
    });
    let (start, page) = (|| executors(&program).pop().unwrap().1, StateId::Page(PageId(0)));
    let bytes = |snapshot: &Snapshot| (**snapshot).as_ref().to_vec();
    let (mut used, mut fresh) = (start(), start());
    run(&mut *used, &[30]);
    let snapshot = used.export(page);
    let before = bytes(&snapshot);
    run(&mut *used, &[2]);
    run(&mut *fresh, &[2]);
    assert!(bytes(&snapshot) == before && bytes(&used.export(page)) != before);
    assert!(bytes(&used.export(page)) == bytes(&fresh.export(page)));
}
