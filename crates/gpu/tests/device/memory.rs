//! Buffers that are too small, pools that move, and a device that is lost.

use std::collections::HashMap;
use std::sync::Arc;

use dewar_formats::{Float, Matrix, Quant};
use dewar_gpu::{Gpu, Limits, Method, Needs};
use dewar_program::*;
use fastrand::Rng;

use crate::support::*;
use crate::{LIMITS, adapter, devices, executors, open, usual_method};

const FEW: Limits = Limits { rows: 5, outputs: 5, ..LIMITS };

fn with_largest_buffer(program: &Program, largest_buffer: usize) -> Result<Gpu, StepError> {
    let mut device = open(&adapter(), usual_method());
    device.traits.largest_buffer = largest_buffer;
    Gpu::new(program, Arc::new(device), FEW, 1 << 30)
}

#[test]
fn matrices_and_experts_that_no_buffer_holds_are_cut_and_change_no_bit() {
    let rng = &mut Rng::with_seed(1);
    let mut matrix = |rows: usize, cols: usize| {
        Matrix::from_floats(Float::F32, cols, Float::F32.encode(&floats(rng, rows * cols, 0.2)))
    };
    let program = program(|program| {
        let table = matrix(600, 256);
        let input = program.push(Op::Embed(table.select_rows((0..600).map(|row| row * 131 % 600))));
        let logits = program.push(Op::Linear(input, Linear { weight: matrix(20, 256), bias: None }));
        let [ups, downs] = [(64, 256), (256, 64)]
            .map(|(rows, cols)| (0..20).map(|_| matrix(rows, cols).quantized(Quant::Bits8)).collect());
        let routing = Routing::softmax(4);
        let mixed =
            program.push(Op::Experts { input, logits, experts: Arc::new(Experts::new(routing, None, ups, downs)) });
        Op::Linear(mixed, Linear { weight: table, bias: None })
    });
    let whole = run(&mut *executors(&program).remove(0).1, &[5]);
    assert!(run(&mut with_largest_buffer(&program, 1 << 17).unwrap(), &[1, 4]) == whole);
    // CUDA has no such limit of its own.
    if usual_method() == Method::Cuda {
        return;
    }
    let refusal = with_largest_buffer(&program, 1 << 12).err().unwrap().to_string();
    assert!(refusal.contains("needs a buffer of"), "{refusal}");
}

fn with_state() -> Program {
    let rng = &mut Rng::with_seed(2);
    program(|program| {
        let [queries, keys, values] = [0, 1, 2].map(|_| input(program, rng, 32, 1.0));
        let shape = Attention::new(1, 1, 32);
        let attended = program.push(Op::attention([queries, keys, values], shape));
        let twice = program.push(Op::Join(vec![attended; 40]));
        Op::TokenShift(twice)
    })
}

#[test]
fn pages_and_slots_keep_their_bytes_while_the_pools_trade_room() {
    let (program, mut rng) = (with_state(), Rng::with_seed(3));
    let Footprint { page, slot, .. } = Needs::of(&program, devices()[0].traits, FEW).footprint;
    let (mut gpu, mut held) = (Gpu::new(&program, devices()[0].clone(), FEW, 20 * slot).unwrap(), HashMap::new());
    for round in 0..600 {
        // Demand switches between pages and slots every hundred rounds.
        let (index, wants_pages) = (rng.usize(..24), round / 100 % 2 == 0);
        let [wanted, other] = [wants_pages, !wants_pages]
            .map(|is_page| if is_page { StateId::Page(PageId(index)) } else { StateId::Slot(RecurrentSlot(index)) });
        if held.remove(&other).is_some() {
            gpu.discard(other);
        }
        let source = held
            .keys()
            .copied()
            .filter(|&id| matches!(id, StateId::Page(_)) == wants_pages && id != wanted)
            .min_by_key(|id| format!("{id:?}"));
        match source.filter(|_| rng.bool()) {
            Some(source) => {
                gpu.copy(source, wanted).unwrap();
                held.insert(wanted, Vec::clone(&held[&source]));
            }
            None => {
                let bytes = codes(&mut rng, if wants_pages { page } else { slot });
                gpu.import(&[wanted], &|_, out| out.copy_from_slice(&bytes)).unwrap();
                held.insert(wanted, bytes);
            }
        }
        assert!(
            round % 20 != 0 || held.iter().all(|(&id, bytes)| (*gpu.export(id)).as_ref() == bytes),
            "round {round}"
        );
    }
}

#[test]
fn reserved_room_changes_no_bit_and_outlasts_an_idle_release() {
    let program = with_state();
    let expected = run(&mut Gpu::new(&program, devices()[0].clone(), FEW, 1 << 30).unwrap(), &[5, 5]);
    let mut gpu = Gpu::new(&program, devices()[0].clone(), FEW, 1 << 30).unwrap();
    gpu.reserve([100, 2, 0]).unwrap();
    assert!(run(&mut gpu, &[5]) == expected[..expected.len() / 2]);
    gpu.release_weights();
    gpu.load_weights(&program).unwrap();
    let segments = [Segment::chain(&[5, 6, 7, 8, 9], 5, &[PageId(0)], RecurrentSlot(1), 5)];
    assert!(gpu.run(Step { segments: &segments }).unwrap().rows().flatten().eq(&expected[expected.len() / 2..]));
}

#[test]
fn a_lost_device_fails_steps_with_a_reason_and_exports_nothing() {
    let device = Arc::new(open(&adapter(), usual_method()));
    let mut gpu = Gpu::new(&with_state(), device.clone(), FEW, 1 << 30).unwrap();
    run(&mut gpu, &[3]);
    assert_eq!(device.fallback_reason(), None);
    device.simulate_loss();
    let failure = gpu
        .run(Step { segments: &[Segment::chain(&[1], 3, &[PageId(0)], RecurrentSlot(1), 1)] })
        .err()
        .unwrap()
        .to_string();
    assert!(failure.starts_with("the GPU failed") && device.fallback_reason().is_some(), "{failure}");
    assert!((*gpu.export(StateId::Page(PageId(0)))).as_ref().is_empty());
}

/// Adds a trace of the step's size to its logits, as a driver that reorders sums would.
struct Sloppy(Box<dyn Executor>, Vec<f32>);

impl Executor for Sloppy {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let (logits, is_alone) = (self.0.run(step)?, step.tokens().count() == 1);
        self.1 = logits.values.iter().map(|value| if is_alone { value.next_up() } else { *value }).collect();
        Ok(Logits { values: &self.1, width: logits.width, stride: logits.stride })
    }

    fn discard(&mut self, id: StateId) {
        self.0.discard(id);
    }

    fn commit(&mut self, _: Step, _: &[usize]) -> Result<(), StepError> {
        unreachable!()
    }

    fn run_pass(&mut self, _: usize, _: Step) -> Result<Logits<'_>, StepError> {
        unreachable!()
    }

    fn copy(&mut self, _: StateId, _: StateId) -> Result<(), StepError> {
        unreachable!()
    }

    fn export(&self, _: StateId) -> Snapshot {
        unreachable!()
    }

    fn import(&mut self, _: &[StateId], _: &Fill) -> Result<(), StepError> {
        unreachable!()
    }

    fn release_weights(&mut self) {
        unreachable!()
    }

    fn load_weights(&mut self, _: &Program) -> Result<(), StepError> {
        unreachable!()
    }
}

#[test]
fn the_check_at_start_catches_one_bit() {
    let program = with_state();
    let mut executor = executors(&program).remove(0).1;
    for context in [2, 20, 4096] {
        dewar_gpu::check_row_counts(&mut *executor, &program, TOKENS, context).unwrap();
    }
    let failure = dewar_gpu::check_row_counts(&mut Sloppy(executor, Vec::new()), &program, TOKENS, 4096).unwrap_err();
    assert!(failure.to_string().contains("depend on the rows beside it"));
}
