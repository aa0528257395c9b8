//! Loads a model on Dewar's own engine, which goes on with the CPU if a GPU fails.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use dewar_chat::Chat;
use dewar_engine::Engine;
use dewar_gpu::{SplitReport, SplitState, SplitWatch};
use dewar_models::Model;
use dewar_program::Offload;
use dewar_server::{DeviceInfo, ModelInfo, OffloadStatus, Service, StreamingStatus};

use super::factory::{EngineFactory, Running};
use super::failover::{Failover, Replace};
use super::vision::LazyTower;
use super::{LoadedModel, media};
use crate::backend::Health;
use crate::host::Host;
use crate::plan::{LoadPlan, Placement, modelfile, remember_offload};
use crate::planner::LocalPlan;

/// Where the model runs just now. It changes if the CPU takes over.
type Current = Arc<Mutex<(Placement, SplitWatch)>>;

impl LocalPlan {
    pub fn load(self, host: &Host) -> Result<LoadedModel> {
        let (details, memory) = (self.details(), self.memory());
        let LoadPlan { config, source, model, placement, mut fallback, drafters, agent_defaults, checkpoint, .. } =
            self.0;
        let tower = model.tower.as_ref().map(|tower| LazyTower::new(tower, &source, config.quant.flatten()));
        let Model { program, vocab_size, task, text_encoder, .. } = { model };
        checkpoint.check_sources()?;
        remember_offload(&host.home, &config, &source, &placement);
        let factory = Arc::new(EngineFactory {
            config,
            name: source.name,
            path: source.path,
            drafters,
            tower,
            text_encoder,
            vocab_size,
            home: host.home.clone(),
            pool: host.pool.clone(),
            watch: Arc::default(),
            loading: host.loading.clone(),
            released: Default::default(),
            expert_counts: Arc::default(),
        });
        // The tokenizer loads beside the weights.
        let (chat, running) = std::thread::scope(|scope| {
            let template = &factory.config.template;
            let chat = scope.spawn(move || Chat::load_with(&checkpoint, template));
            let running = factory.start(&program, placement).or_else(|cause| {
                let Some(cpu) = fallback.take() else { return Err(cause) };
                warn_of_move(cause);
                factory.start(&program, cpu)
            });
            (chat.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), running)
        });
        let (mut chat, running) = (chat?, running.with_context(|| factory.path.display().to_string())?);

        let place = format!("{} with {} threads", running.placement.backend.info().name(), host.threads());
        let images =
            factory.tower.as_ref().filter(|_| running.placement.vision_bytes > 0).map(|tower| tower.image_config);
        let images = images.filter(|images| {
            let is_known = chat.accept_images(images.markup);
            if !is_known {
                tracing::warn!(
                    "the vision tower is left out: the tokenizer lacks `{}`",
                    images.markup.opening.concat()
                );
            }
            is_known
        });
        let placement = Some(running.placement.clone());
        let (engine, current) = with_failover(&factory, running, fallback);
        let mut service = Service::new(factory.name.clone(), chat, engine).with(media(images));
        (service.checks_arguments, service.agent_defaults, service.task) = (true, agent_defaults, task);
        source.modelfile.inspect(|own| modelfile::apply(own, &mut service));
        let info =
            ModelInfo { details, memory, attention_parity: program.attention_parity(), ..info(&factory, current) };
        Ok(LoadedModel { placement, ..LoadedModel::new(service, info, place, &factory.config) })
    }
}

fn warn_of_move(why: impl std::fmt::Display) {
    tracing::warn!("{why:#}; going on with the CPU");
}

fn with_failover(factory: &Arc<EngineFactory>, running: Running, cpu: Option<Placement>) -> (Box<dyn Engine>, Current) {
    let Running { engine, placement, split } = running;
    let (backend, current) = (placement.backend.clone(), Arc::new(Mutex::new((placement, split))));
    if !backend.info().can_fail {
        return (engine, current);
    }
    let replace = cpu.map(|cpu| replacement(factory.clone(), cpu, current.clone()));
    let can_move = replace.is_some();
    let fault = move || match backend.health() {
        Health::Good => None,
        // With nowhere else to go, memory that ran out is no reason to give up.
        Health::Degraded(why) => can_move.then_some(why),
        Health::Lost(why) => Some(why),
    };
    (Box::new(Failover::new(engine, Box::new(fault), replace)), current)
}

fn replacement(factory: Arc<EngineFactory>, cpu: Placement, current: Current) -> Replace {
    Box::new(move |why| {
        warn_of_move(why);
        let running = factory.reload().and_then(|program| factory.start(&program, cpu));
        let Running { engine, placement, split } = running.inspect_err(|cause| tracing::error!("{cause:#}")).ok()?;
        *current.lock().expect("no holder panics") = (placement, split);
        Some(engine)
    })
}

fn info(factory: &Arc<EngineFactory>, current: Current) -> ModelInfo {
    let counts = factory.expert_counts.clone();
    let device = move || {
        let (Placement { backend, footprint, memory, streamed, pipeline, .. }, split) =
            &*current.lock().expect("no holder panics");
        let (backend, split) = (backend.info(), split.get());
        DeviceInfo {
            engine: "native",
            is_exact: split.state == SplitState::Off,
            ane_ffn: None,
            device: backend.kind,
            kernels: backend.kernels,
            weight_bytes: footprint.weights,
            memory_limit: memory.limit,
            ffn_split: Some(split_status(&split)),
            offload: pipeline.as_ref().map(|pipeline| {
                let Offload { cpu_layers, cpu_experts, cards, .. } = pipeline.offload.clone();
                OffloadStatus { cpu_layers, cpu_moe_layers: cpu_experts, gpu_layers: cards }
            }),
            streaming: streamed.map(|streamed| {
                let [uses, hits, bytes_read] =
                    [&counts.uses, &counts.hits, &counts.bytes_read].map(|it| it.load(Relaxed));
                StreamingStatus { expert_bytes: streamed.bytes, cached_bytes: streamed.cached, uses, hits, bytes_read }
            }),
        }
    };
    let watcher = factory.clone();
    ModelInfo {
        health_error: Box::new(move || watcher.file_fault()),
        revision: factory.home.revision(&factory.path),
        drafters: factory.drafters.names(),
        threads: factory.pool.current_num_threads(),
        device: Box::new(device),
        ..ModelInfo::default()
    }
}

fn split_status(report: &SplitReport) -> dewar_server::FfnSplit {
    dewar_server::FfnSplit {
        state: match report.state {
            SplitState::Off => "off",
            SplitState::Split => "split",
            SplitState::Stopped => "stopped",
        },
        share: report.share,
        minimum_rows: report.minimum_rows,
        reason: report.reason.clone(),
        split_commands: report.steps,
        evaluations: report.evaluations,
        ane_ms: report.second_device_time.as_secs_f64() * 1e3,
        reruns: report.reruns,
    }
}

#[cfg(test)]
mod tests {
    use dewar_engine::{Event, Image, Request};

    use super::*;
    use crate::config::Device;
    use crate::testing::{host, host_with_card, llama, planned};

    /// The log-probabilities of a short greedy reply. `None` if it failed.
    fn ask(model: &LoadedModel) -> Option<String> {
        let request = Request { prompt: vec![1, 2], max_tokens: 4, logprobs: Some(2), ..Request::default() };
        let events: Vec<_> = dewar_engine::events(&*model.service.engine, request).unwrap().collect();
        let scores = events
            .iter()
            .filter_map(|event| if let Event::Token { score, .. } = event { score.as_ref() } else { None });
        matches!(events.last(), Some(Event::Finished(_))).then(|| format!("{:?}", Vec::from_iter(scores)))
    }

    #[test]
    fn models_that_share_a_process_answer_as_each_does_alone() {
        let (names, shared) = (["llama", "qwen3_5"], host(Device::Cpu));
        let load = |host: &Host, name| planned(host, name).load(host).unwrap();
        let alone = names.map(|name| ask(&load(&host(Device::Cpu), name)).unwrap());
        let [first, second] = names.map(|name| load(&shared, name));
        assert_eq!([&first, &second].map(|model| ask(model).unwrap()), alone);
        drop(first);
        assert!(ask(&second).unwrap() == alone[1] && alone[0] != alone[1]);
    }

    #[test]
    fn text_and_images_keep_to_the_hosts_threads() {
        for device in [Device::Cpu, Device::Reference] {
            let host = host(device);
            let model = planned(&host, "qwen3_5").load(&host).unwrap();
            let side = model.service.media.image_config.unwrap().side;
            let image = Arc::new(Image::new([1, 2], vec![9; 2 * side * side * 3]));
            let request = Request { prompt: vec![1; 4], images: vec![(1, image)], max_tokens: 2, ..Request::default() };
            let last = dewar_engine::events(&*model.service.engine, request).unwrap().last();
            assert!(matches!(last, Some(Event::Finished(_))), "{last:?}");
        }
        // This fails if anything has started rayon's global pool.
        rayon::ThreadPoolBuilder::new().num_threads(1).build_global().unwrap();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_cpu_takes_over_from_a_gpu_that_is_lost_at_the_start_or_later() {
        for is_lost_at_start in [true, false] {
            let (host, gpu) = host_with_card(1 << 30);
            let plan = llama(&host);
            if is_lost_at_start {
                gpu.simulate_loss();
            }
            let model = plan.load(&host).unwrap();
            let answers_on = || (ask(&model).is_some(), (model.info.device)().device);
            if !is_lost_at_start {
                assert_eq!(answers_on(), (true, "gpu"));
                gpu.simulate_loss();
                // This request may be the first to find out.
                answers_on();
            }
            assert_eq!(answers_on(), (true, "cpu"));
        }
    }
}
