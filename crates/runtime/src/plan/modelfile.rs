//! Applies the defaults that a model has in Ollama's store.

use dewar_hub::Modelfile;
use dewar_server::Service;
use serde_json::Value;

const NUMBERS: [&str; 7] =
    ["temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "top_k"];
/// They are for loading, and change no answer.
const HINTS: [&str; 8] =
    ["num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "num_keep", "draft_num_predict"];

pub fn apply(Modelfile { system, parameters, .. }: &Modelfile, service: &mut Service) {
    let [numbers @ .., top_k] = NUMBERS.map(|key| parameters.get(key).and_then(Value::as_f64));
    let own = &mut service.chat.defaults;
    own.top_k = top_k.map_or(own.top_k, |count| count as usize);
    let settings = [
        &mut own.temperature,
        &mut own.top_p,
        &mut own.min_p,
        &mut own.repetition_penalty,
        &mut own.presence_penalty,
        &mut own.frequency_penalty,
    ];
    settings
        .into_iter()
        .zip(numbers)
        .for_each(|(setting, given)| *setting = given.map_or(*setting, |given| given as f32));
    let stops = parameters.get("stop").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    (service.system, service.stops) = (system.clone(), stops.map(Into::into).collect());
}

/// What `apply` leaves, and could change an answer.
pub fn unused(modelfile: &Modelfile) -> Vec<String> {
    let is_known = |key: &str| key == "stop" || NUMBERS.contains(&key) || HINTS.contains(&key);
    let parameters = modelfile.parameters.keys().filter(|key| !is_known(key)).map(|key| format!("`{key}`"));
    modelfile.has_go_template.then(|| "Go template".into()).into_iter().chain(parameters).collect()
}
