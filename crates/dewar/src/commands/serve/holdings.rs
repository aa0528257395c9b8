//! Loads the models that a server starts with.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use dewar_runtime::{Holdings, Host, ModelLibrary, PlanError};
use dewar_server::{Library, ModelMemory, Models};

use crate::args::{ServeArgs, Settings};
use crate::ui::progress::{self, Terminal, Waiting};
use crate::ui::{banner, wording};

/// Those that do not fit beside the earlier ones wait for their first request. Returns the lines that announce them.
pub fn load(
    args: &ServeArgs,
    settings: Settings,
    host: Arc<Host>,
    models: &Models,
    address: SocketAddr,
) -> Result<String, PlanError> {
    let configure = Box::new(move |model: &Path| settings.other_model(model));
    let holdings =
        Holdings { config: &args.model_config(), others: &args.other_models, configure, is_on_demand: args.on_demand };
    let (library, plans) = ModelLibrary::new(host.clone(), holdings, &Terminal, wording::describe)?;
    let (mut lines, mut first, mut used) = (Vec::new(), None, [0; 2]);
    for plan in plans {
        let (memory, name, context) = (plan.memory(), plan.source.name.clone(), plan.context());
        let with = [false, true]
            .map(|is_on_card| used[usize::from(is_on_card)] + memory.part(is_on_card).map_or(0, ModelMemory::least));
        let overflows = |is_on_card| {
            memory.part(is_on_card).is_some() && with[usize::from(is_on_card)] > library.budget(is_on_card)
        };
        if first.is_some() && [false, true].into_iter().any(overflows) {
            models.add(library.describe(&name).map_err(anyhow::Error::msg)?);
            lines.push(format!("Also      {name}, which takes the place of others when it is asked for"));
            continue;
        }
        let waiting = Waiting::start(format!("Loading {name}"), progress::of(&host));
        let model = plan.load(&host)?;
        drop(waiting);
        match first {
            None => first = Some(banner::model(&model, address)),
            Some(_) => lines.push(format!("Also      {name} on {}, with a context of {context} tokens", model.place)),
        }
        used = with;
        models.add_loaded(model.service, model.info);
    }
    models.attach(Box::new(library));
    lines.extend(
        args.on_demand.then(|| "On demand Any model that `dewar list` shows. Nothing is downloaded unasked.".into()),
    );
    lines.push(first.unwrap_or(format!("Serving at http://{address}, with no model loaded yet")));
    Ok(lines.join("\n"))
}
