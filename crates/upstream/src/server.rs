//! One upstream server: what kind it is, and how it is asked.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use dewar_engine::Request;
use serde_json::{Map, Value, json};
use ureq::tls::{RootCerts, TlsConfig};

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const QUESTION_LIMIT: Duration = Duration::from_secs(30);
/// A first event may repeat the whole prompt.
const LONGEST_LINE: u64 = 32 << 20;

pub struct Server {
    pub url: String,
    /// It has a route of its own for token ids. vLLM and SGLang extend OpenAI's in the same way.
    pub is_llama_cpp: bool,
    pub context: usize,
    /// The most tokens to ask for at once.
    pub max_continuation_tokens: usize,
    model: String,
    key: Option<String>,
    agent: ureq::Agent,
}

pub enum BackendError {
    /// Another server may do better.
    Lost(String),
    /// The request itself is at fault.
    Refused(String),
}

impl BackendError {
    /// Some builds of llama.cpp report a reply whose limit falls inside a character as their own failure.
    fn is_cut_character(&self) -> bool {
        matches!(self, Self::Lost(text) if text.starts_with("Failed to parse input"))
    }

    fn text(self) -> String {
        let (Self::Lost(text) | Self::Refused(text)) = self;
        text
    }
}

/// One event of a stream.
#[derive(Default)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    /// From llama.cpp: how many it has made so far, and the text since its last event.
    pub made: Option<(usize, String)>,
    pub cached: Option<usize>,
    /// Whether it ended for want of room, if it has ended.
    pub is_full: Option<bool>,
}

fn lost(cause: impl ToString) -> BackendError {
    BackendError::Lost(cause.to_string())
}

fn complaint(body: &Value) -> String {
    let found = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]]
        .into_iter()
        .find_map(Value::as_str);
    found.unwrap_or("it gave no reason").chars().filter(|letter| !letter.is_control()).take(500).collect()
}

fn ids(list: &Value) -> Option<Vec<u32>> {
    list.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

impl Server {
    pub fn connect(url: &str, key: Option<&str>) -> Result<Self, String> {
        // Prompts go to this address and no other, so proxies and redirects are not followed.
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0);
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let agent = config.timeout_connect(Some(CONNECT_LIMIT)).tls_config(tls).build().into();
        let mut this = Self {
            url: url.into(),
            is_llama_cpp: false,
            context: 0,
            max_continuation_tokens: usize::MAX,
            model: String::new(),
            key: key.map(Into::into),
            agent,
        };
        let listed = this.ask("/v1/models", None)?;
        let model = &listed["data"][0];
        this.is_llama_cpp = model["owned_by"] == "llamacpp";
        // SGLang refuses a limit that its cache could not hold, and does not say how much that is.
        this.max_continuation_tokens = if model["owned_by"] == "sglang" { 4096 } else { usize::MAX };
        this.model = model["id"].as_str().ok_or("it lists no model")?.into();
        let context = match this.is_llama_cpp {
            true => this.ask("/props", None)?["default_generation_settings"]["n_ctx"].as_u64(),
            false => model["max_model_len"].as_u64(),
        };
        this.context = context
            .filter(|&tokens| tokens > 1)
            .ok_or("it does not say its context; is it vLLM, SGLang or llama.cpp?")? as usize;
        Ok(this)
    }

    fn send(
        &self,
        route: &str,
        body: Option<Value>,
        limit: Option<Duration>,
    ) -> Result<impl Read + use<>, BackendError> {
        let mut request = ureq::http::Request::builder().uri(format!("{}{route}", self.url));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        request =
            request.method(if body.is_some() { "POST" } else { "GET" }).header("content-type", "application/json");
        let request = request.body(body.map_or(String::new(), |body| body.to_string())).map_err(lost)?;
        let response =
            self.agent.run(self.agent.configure_request(request).timeout_global(limit).build()).map_err(lost)?;
        let (status, body) = (response.status().as_u16(), response.into_body().into_reader());
        if status == 200 {
            return Ok(body);
        }
        let said =
            format!("{} (HTTP {status})", complaint(&serde_json::from_reader(body.take(1 << 16)).unwrap_or_default()));
        Err(match status {
            400 | 413 | 422 => BackendError::Refused(said),
            401 | 403 => BackendError::Lost(format!("{said}; check --upstream-key")),
            _ => BackendError::Lost(said),
        })
    }

    fn ask(&self, route: &str, body: Option<Value>) -> Result<Value, String> {
        let answer = self.send(route, body, Some(QUESTION_LIMIT)).map_err(BackendError::text)?;
        serde_json::from_reader(BufReader::new(answer.take(LONGEST_LINE))).map_err(|_| format!("{route} gave no JSON"))
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, String> {
        let body = match self.is_llama_cpp {
            true => json!({"content": text, "add_special": false}),
            false => json!({"model": self.model, "prompt": text, "add_special_tokens": false}),
        };
        ids(&self.ask("/tokenize", Some(body))?["tokens"]).ok_or("/tokenize gave no tokens".into())
    }

    /// Every setting is sent, since each server has defaults of its own.
    fn body(&self, request @ Request { prompt, sampling, logit_bias, .. }: &Request) -> Value {
        let mut body = json!({
            "prompt": prompt, "stream": true, "temperature": sampling.temperature, "top_p": sampling.top_p,
            "min_p": sampling.min_p, "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "top_k": if sampling.top_k == 0 { -1 } else { sampling.top_k.min(1 << 30) as i64 },
            // Within all their ranges, and never llama.cpp's word for a random one.
            "seed": sampling.seed % (1 << 31),
        });
        let own = match self.is_llama_cpp {
            true => json!({
                "n_predict": request.max_tokens, "return_tokens": true, "timings_per_token": true, "logit_bias": logit_bias,
                "repeat_penalty": sampling.repetition_penalty, "repeat_last_n": self.context,
                "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            }),
            false => json!({
                "model": self.model, "max_tokens": request.max_tokens, "return_token_ids": true,
                "logit_bias": logit_bias.iter().map(|(token, bias)| (token.to_string(), json!(bias))).collect::<Map<_, _>>(),
                "repetition_penalty": sampling.repetition_penalty,
                // vLLM takes only short salts, of some letters.
                "cache_salt": request.cache_salt.as_ref().map(|salt| blake3::hash(salt.as_bytes()).to_string()),
                "ignore_eos": request.end_tokens.is_empty(),
            }),
        };
        body.as_object_mut().into_iter().zip(own.as_object()).for_each(|(body, own)| body.extend(own.clone()));
        body
    }

    /// Dropping the stream cancels the request.
    pub fn generate(
        &self,
        request: &Request,
    ) -> Result<impl Iterator<Item = Result<Chunk, BackendError>> + use<>, BackendError> {
        let (route, is_llama_cpp) =
            (if self.is_llama_cpp { "/completion" } else { "/v1/completions" }, self.is_llama_cpp);
        let mut stream = match self.send(route, Some(self.body(request)), None) {
            Err(error) if is_llama_cpp && error.is_cut_character() => None,
            stream => Some(BufReader::new(stream?)),
        };
        Ok(std::iter::repeat_with(move || match stream.as_mut().map(|stream| next_chunk(stream, is_llama_cpp)) {
            Some(chunk) if !(is_llama_cpp && chunk.as_ref().is_err_and(BackendError::is_cut_character)) => chunk,
            _ => Ok(Chunk { is_full: Some(true), ..Chunk::default() }),
        }))
    }
}

fn next_chunk(stream: &mut impl BufRead, is_llama_cpp: bool) -> Result<Chunk, BackendError> {
    loop {
        let mut line = Vec::new();
        if stream.take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(lost)? == 0 {
            return Err(lost("its reply broke off"));
        }
        if let Some(event) = line.strip_prefix(b"data:").or(line.strip_prefix(b"error:")) {
            return read_chunk(&serde_json::from_slice(event).map_err(|_| lost("its reply broke off"))?, is_llama_cpp);
        }
    }
}

fn read_chunk(event: &Value, is_llama_cpp: bool) -> Result<Chunk, BackendError> {
    let count = |value: &Value| value.as_u64().map(|count| count as usize);
    if event.get(if is_llama_cpp { "stop" } else { "choices" }).is_none() {
        return Err(if event["error"]["code"] == 400 {
            BackendError::Refused(complaint(event))
        } else {
            lost(complaint(event))
        });
    }
    if is_llama_cpp {
        let has_ended = event["stop"] == true;
        return Ok(Chunk {
            tokens: ids(&event["tokens"]).filter(|_| !has_ended).unwrap_or_default(),
            made: count(&event["tokens_predicted"]).zip(event["content"].as_str().map(Into::into)),
            cached: count(&event["timings"]["cache_n"]),
            is_full: has_ended.then(|| event["stop_type"] == "limit"),
        });
    }
    let choice = &event["choices"][0];
    let tokens = ids(&choice["token_ids"]);
    if tokens.is_none() && choice["text"].as_str().is_some_and(|text| !text.is_empty()) {
        return Err(lost("it sends text without token ids; it needs a release that has `return_token_ids`"));
    }
    match choice["finish_reason"].as_str() {
        Some(reason @ ("abort" | "error")) => Err(lost(format!("it ended the reply with `{reason}`"))),
        reason => Ok(Chunk {
            tokens: tokens.unwrap_or_default(),
            is_full: reason.map(|reason| reason == "length"),
            ..Chunk::default()
        }),
    }
}
