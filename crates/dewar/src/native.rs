//! Makes a service of the native engine, which goes on with the CPU if a GPU fails.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use dewar_chat::{Chat, Overrides};
use dewar_engine::Engine;
use dewar_formats::Checkpoint;
use dewar_gpu::{SplitState, SplitWatch};
use dewar_program::Program;
use dewar_server::{DeviceInfo, ModelInfo, Service};

use crate::engines::Started;
use crate::failover::{Failover, Replace};
use crate::placement::{Placed, Placement, Target};
use crate::start::{Running, Starter};
use crate::terminal::say;
use crate::{download, ffn_split, machine, vision};

fn warn_of_move(why: impl std::fmt::Display) {
    say!("warning: {why:#}; going on with the CPU");
}

pub fn serve(
    starter: Arc<Starter>,
    (program, checkpoint, overrides): (Program, Checkpoint, Overrides),
    placed: Placed,
) -> Result<Started> {
    let Placed { chosen, mut fallback } = placed;
    let start = || {
        starter.start(&program, chosen).or_else(|cause| {
            let Some(cpu) = fallback.take() else { return Err(cause) };
            warn_of_move(cause);
            starter.start(&program, cpu)
        })
    };
    // Not on the global pool, which a split's calibration needs whole while it waits.
    let (chat, running) = std::thread::scope(|scope| {
        let (chat, running) = (scope.spawn(move || Chat::load_with(&checkpoint, &overrides)), start());
        (chat.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), running)
    });
    let (chat, running) = (chat?, running.with_context(|| starter.path.display().to_string())?);
    let Running { engine, placement, split } = running;
    let place = format!("{} with {} threads", placement.target.name(), starter.threads);
    let sees = placement.tower_bytes > 0 && chat.tokenizer.has_image_markup();
    let media = vision::media(starter.tower.as_ref().filter(|_| sees).map(|tower| tower.image_config));
    let device = if let Target::Gpu(device, _) = &placement.target { Some(device.clone()) } else { None };
    let (mut engine, current): (Box<dyn Engine>, _) = (Box::new(engine), Arc::new(Mutex::new((placement, split))));
    if let Some(device) = device {
        let replace = fallback.map(|cpu| replacement(starter.clone(), cpu, current.clone()));
        // With nowhere else to go, memory that ran out is no reason to give up.
        let can_move = replace.is_some();
        let trouble = move || device.trouble().filter(|_| can_move || device.check().is_err());
        engine = Box::new(Failover::new(engine, Box::new(trouble), replace));
    }
    let mut service = Service::new(starter.name.clone(), chat, engine).with(media);
    service.checks_arguments = true;
    Ok(Started {
        service,
        about: ModelInfo { attention_parity: program.attention_parity(), ..about(&starter, current) },
        place,
    })
}

/// `current` changes if the CPU takes over.
fn about(starter: &Arc<Starter>, current: Arc<Mutex<(Placement, SplitWatch)>>) -> ModelInfo {
    let whereabouts = move || {
        let (Placement { target, footprint, plan, .. }, split) = &*current.lock().expect("no holder panics");
        let split = split.get();
        DeviceInfo {
            engine: "native",
            is_exact: split.state == SplitState::Off,
            ane_ffn: None,
            device: target.kind(),
            kernels: target.kernels(),
            weight_bytes: footprint.weights,
            memory_limit: plan.limit,
            ffn_split: Some(ffn_split::status(&split)),
        }
    };
    let watcher = starter.clone();
    ModelInfo {
        trouble: Box::new(move || watcher.trouble()),
        revision: download::revision(&starter.path),
        drafters: starter.drafters.names(),
        threads: starter.threads,
        device: Box::new(whereabouts),
        resident_bytes: || machine::resident_memory(std::process::id()).map(|bytes| bytes as usize),
        ..ModelInfo::default()
    }
}

fn replacement(starter: Arc<Starter>, cpu: Placement, current: Arc<Mutex<(Placement, SplitWatch)>>) -> Replace {
    Box::new(move |why| {
        warn_of_move(why);
        let running = starter.reload().and_then(|program| starter.start(&program, cpu));
        let Running { engine, placement, split } = running.inspect_err(|cause| say!("error: {cause:#}")).ok()?;
        *current.lock().expect("no holder panics") = (placement, split);
        Some(Box::new(engine))
    })
}
