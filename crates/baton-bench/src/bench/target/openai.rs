//! `/v1/completions` with token ids for a prompt, streamed as server-sent events.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, RequestBuilder, Response, Url};
use serde_json::{Value, json};

use super::Usage;

const SHORT_CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct OpenAi {
    client: Client,
    /// The API's URL, such as `http://localhost:8000/v1`, with no slash at its end.
    base: String,
    api_key: Option<String>,
}

impl OpenAi {
    pub(super) fn new(url: &str, api_key: Option<&str>) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|parsed| ["http", "https"].contains(&parsed.scheme()));
        let parsed =
            parsed.with_context(|| format!("--url is {url:?}; it must be like http://localhost:8000/v1"))?;
        let base =
            parsed.as_str().trim_end_matches('/').trim_end_matches("/completions").trim_end_matches("/chat");
        let base = if parsed.path() == "/" { format!("{base}/v1") } else { base.to_owned() };
        // A proxy would be timed along with the server.
        let client = Client::builder().no_proxy().connect_timeout(SHORT_CALL_TIMEOUT).build()?;
        Ok(Self { client, base, api_key: api_key.map(str::to_owned) })
    }

    /// Lists the server's models without its adapters, which are the entries that have a `parent`.
    pub(super) async fn base_models(&self) -> Result<Vec<String>> {
        let url = format!("{}/models", self.base);
        let body = self.send(self.client.get(&url).timeout(SHORT_CALL_TIMEOUT)).await?.bytes().await?;
        let list: Value = serde_json::from_slice(&body).unwrap_or_default();
        let models = list["data"]
            .as_array()
            .with_context(|| format!("{url} lists no models; name one with --model"))?;
        let base_models = models.iter().filter(|model| model["parent"].is_null());
        Ok(base_models.filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    pub(super) async fn generate(
        &self,
        model: &str,
        prompt: &[u32],
        output_tokens: u32,
        mut on_tokens: impl FnMut(u64),
    ) -> Result<Usage> {
        let body = json!({
            "model": model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "ignore_eos": true,
            "temperature": 0,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let request =
            self.client.post(format!("{}/completions", self.base)).header("content-type", "application/json");
        let mut response = self.send(request.body(body.to_string())).await?;
        let mut events = Events::default();
        while let Some(bytes) = response.chunk().await? {
            events.read(&bytes, &mut on_tokens)?;
        }
        events.finish()
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key.trim());
        }
        let response = request.send().await.map_err(|error| {
            anyhow::anyhow!("cannot reach {}: {}", self.base, anyhow::Error::from(error).root_cause())
        })?;
        let status = response.status();
        let path = response.url().path().to_owned();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.text().await.unwrap_or_default();
        let error: Value = serde_json::from_str(&body).unwrap_or_default();
        bail!("{path} answered {status}: {:.300}", error["error"]["message"].as_str().unwrap_or(body.trim()))
    }
}

/// Reads a stream in which each event is one `data:` line, as all such servers write it.
#[derive(Default)]
struct Events {
    /// The start of a line whose end has not come yet.
    unread: Vec<u8>,
    usage: Usage,
    began: bool,
    ended: bool,
}

impl Events {
    fn read(&mut self, bytes: &[u8], on_tokens: &mut impl FnMut(u64)) -> Result<()> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unread.extend_from_slice(part);
            if part.ends_with(b"\n")
                && let Some(data) = std::mem::take(&mut self.unread).strip_prefix(b"data:")
            {
                self.event(data.trim_ascii(), on_tokens)?;
            }
        }
        Ok(())
    }

    fn event(&mut self, data: &[u8], on_tokens: &mut impl FnMut(u64)) -> Result<()> {
        if data == b"[DONE]" {
            self.ended = true;
            return Ok(());
        }
        let event: Value = serde_json::from_slice(data).context("an event of the stream is not JSON")?;
        let error = &event["error"];
        let choice = &event["choices"][0];
        let usage = &event["usage"];
        ensure!(
            error.is_null(),
            "{}",
            error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned)
        );
        if choice.is_object() {
            let ends = choice["finish_reason"].is_string();
            // An event without text still counts as a token, unless it only ends a stream that has had tokens.
            if !(ends && self.began && choice["text"].as_str().is_none_or(str::is_empty)) {
                on_tokens(1);
            }
            self.began = true;
            self.ended |= ends;
        }
        if usage.is_object() {
            let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
            self.usage = Usage { output_tokens: usage["completion_tokens"].as_u64(), cached_tokens };
        }
        Ok(())
    }

    fn finish(self) -> Result<Usage> {
        ensure!(self.ended, "the answer ended early, or is not a stream of events");
        Ok(self.usage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &str = concat!(
        ": keep-alive\n\n",
        "data: {\"choices\":[{\"text\":\"é\",\"finish_reason\":null}],\"usage\":null}\r\n\r\n",
        "data:{\"choices\":[{\"text\":\"\"}]}\n\n",
        "data: {\"choices\":[{\"text\":\"\",\"finish_reason\":\"length\"}]}\n\n",
        "data: {\"choices\":[],\"usage\":{\"completion_tokens\":3,\"prompt_tokens_details\":{\"cached_tokens\":16}}}\n\n",
        "data: [DONE]\n\n",
    );

    fn read(stream: &str, chunk: usize) -> Result<(u64, Usage)> {
        let mut events = Events::default();
        let mut tokens = 0;
        stream
            .as_bytes()
            .chunks(chunk)
            .try_for_each(|bytes| events.read(bytes, &mut |more| tokens += more))?;
        Ok((tokens, events.finish()?))
    }

    #[test]
    fn a_stream_reads_the_same_however_it_is_cut() {
        for chunk in 1..=STREAM.len() {
            assert_eq!(
                read(STREAM, chunk).unwrap(),
                (2, Usage { output_tokens: Some(3), cached_tokens: Some(16) })
            );
        }
    }

    #[test]
    fn a_broken_or_failed_stream_is_an_error() {
        assert!(read(&STREAM[..100], 7).is_err());
        assert_eq!(
            read("data: {\"error\":{\"message\":\"no worker\"}}\n\n", 7).unwrap_err().to_string(),
            "no worker"
        );
    }

    #[test]
    fn a_url_may_name_the_host_the_api_or_an_endpoint() {
        for end in ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"] {
            assert_eq!(
                OpenAi::new(&format!("http://localhost:8000{end}"), None).unwrap().base,
                "http://localhost:8000/v1"
            );
        }
        assert!(OpenAi::new("localhost:8000", None).is_err());
    }
}
