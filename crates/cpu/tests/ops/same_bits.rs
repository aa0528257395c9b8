//! Inputs here do lose something to rounding, so that any change of arithmetic shows.

use dewar_cpu::{Cpu, KvDtype, Tier};
use dewar_formats::{Float, Matrix};
use dewar_program::reference::Reference;
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::tiers;

/// Enough for every tier to expand its weights, and a remainder.
const ROWS: usize = 45;
/// More than one slice of expanded weights.
const COLS: usize = 1280;

/// Tiers apply sub-block scales as integers or as floats, and many rows take expanded weights while few do not. Only
/// the bf16 instructions round in ways of their own. If a hash changes, raise `NUMERICS_VERSION` as well.
#[test]
fn every_format_gives_the_same_bits_for_any_rows_on_every_vector_tier() {
    let rng = &mut Rng::with_seed(7);
    let table = Matrix::from_floats(Float::F32, COLS, Float::F32.encode(&floats(rng, ROWS * COLS, 3.0)));
    let linear =
        |weight| program(|program| Op::Linear(program.push(Op::Embed(table.clone())), Linear { weight, bias: None }));
    let programs: Vec<_> = matrices(rng, 32, COLS).into_iter().chain(trellises(rng, 32, COLS)).map(linear).collect();
    for kernels in tiers() {
        let mut hash: u64 = 0;
        for (index, program) in programs.iter().enumerate() {
            let mut cpu = Cpu::new(program, kernels, 1).unwrap();
            let whole = run(&mut cpu, &[ROWS]);
            assert!(whole == run(&mut cpu, &[1, 2, 3, 4, 5, 6, 11, 13]), "{}, matrix {index}", kernels.tier().name());
            hash = whole
                .iter()
                .fold(hash, |hash, value| (hash ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01B3));
        }
        assert!(Cpu::numerics_version(kernels).ends_with("arithmetic 4"));
        let expected = match kernels.tier() {
            // It has no fused multiply-add.
            Tier::Portable => continue,
            Tier::Avx512Bf16 => 9_946_267_907_455_128_503,
            Tier::NeonBf16 => 9_194_070_533_547_115_225,
            _ => 10_304_500_966_309_628_044,
        };
        assert_eq!(hash, expected, "{}", kernels.tier().name());
    }
}

/// Beyond 4,096 keys, a partition has more than one split.
#[test]
fn threads_that_share_a_long_context_change_no_bit() {
    const KEYS: usize = 4400;
    let (tokens, pages): (Vec<_>, Vec<_>) =
        ((0..TOKENS as u32).cycle().take(KEYS).collect(), (0..KEYS.div_ceil(PAGE_TOKENS)).map(PageId).collect());
    for window in [None, Some(700)] {
        let rng = &mut Rng::with_seed(9);
        let shape = Attention::new(2, 1, 8).masked(Mask { window, ..Mask::default() });
        let mut program = Program::default();
        let [queries, keys, values] = [16, 8, 8].map(|width| input(&mut program, rng, width, 2.0));
        // Attending with the first rows would take most of the time, so a first program only stores them.
        let mut storing = program.clone();
        storing.push(Op::Store { keys, values, shape });
        storing.push(Op::SelectRows(keys));
        let out =
            program.push(Op::Attention { queries, keys, values, shape, sinks: Some(vec![1.0, 9.0]), top_blocks: None });
        program.push(Op::SelectRows(out));
        let last_rows = |start: &dyn Fn(&Program) -> Box<dyn Executor>| -> Vec<f32> {
            let chain = |rows: std::ops::Range<usize>, outputs| {
                [Segment::chain(&tokens[rows.clone()], rows.start, &pages, RecurrentSlot(0), outputs)]
            };
            let (mut first, mut second) = (start(&storing), start(&program));
            first.run(Step { segments: &chain(0..KEYS - 3, 0) }).unwrap();
            for id in pages.iter().flat_map(|&page| [StateId::Page(page), StateId::WindowPage(page)]) {
                let page = first.export(id);
                second.import(&[id], &|_, bytes| bytes.copy_from_slice((*page).as_ref())).unwrap();
            }
            second.run(Step { segments: &chain(KEYS - 3..KEYS, 3) }).unwrap().rows().flatten().copied().collect()
        };
        let expected = last_rows(&|program| Box::new(Reference::new(program.clone())));
        for (kv_dtype, tolerance) in [(KvDtype::F16, 1e-5), (KvDtype::Int8, 1e-2)] {
            for kernels in tiers().map(|kernels| kernels.with_kv_dtype(kv_dtype)) {
                let on = |threads| last_rows(&|program| Box::new(Cpu::new(program, kernels, threads).unwrap()));
                let alone = on(1);
                assert!(
                    alone.iter().zip(&expected).all(|(found, wanted)| (found - wanted).abs() < tolerance),
                    "{alone:?} {expected:?}"
                );
                assert!([2, 3, 16].into_iter().all(|threads| on(threads) == alone));
            }
        }
    }
}
