use baton_core::{Constraint, Dry, Error, Generation, ModelDefaults, PageHash, Priority, Sampling, Stopping};
use baton_core::{Task, TokenId, ToolChoice};
use baton_proto::v1::finished::Matched;
use baton_proto::v1::{self, FinishReason, GenerateRequest};
use tonic::Code;

use crate::support::model::{encode, letters, logprob};
use crate::support::{FakeWorker, TestRouter, check_error, message, request, until};

fn last_generation(worker: &FakeWorker) -> Generation {
    let Task::Generate(generation) = worker.last_job().task else { panic!("the job is no generation") };
    *generation
}

#[tokio::test]
async fn a_stream_is_started_then_deltas_then_finished_then_a_summary() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let transcript = router.generate(GenerateRequest { request_id: "mine".into(), ..request(5) }).await;

    let started = transcript.started();
    let summary = transcript.summary();
    assert_eq!((&*started.request_id, &*started.model, started.seed), ("mine", "tiny", 0));
    assert_eq!(started.candidates, []);
    let [choice] = transcript.choices.as_slice() else { panic!("{transcript:?}") };
    assert_eq!((&choice.tokens, &*choice.text), (&letters(0, 0, 5), "abcde"));
    assert_eq!((choice.reason(), choice.finished.as_ref().unwrap().logprob), (FinishReason::MaxTokens, None));
    assert_eq!(summary.prompt_tokens as usize, encode("Hello").len());
    assert_eq!((summary.completion_tokens, summary.handoffs, &*summary.fingerprint), (5, 0, "same"));
    let times = [summary.queue_time, summary.time_to_first_token, summary.total_time];
    assert!(
        times.map(|time| std::time::Duration::try_from(time.unwrap()).unwrap()).is_sorted(),
        "{summary:?}"
    );
    assert!(summary.prefill_tokens_per_second > 0.0 && summary.decode_tokens_per_second > 0.0);
}

#[tokio::test]
async fn every_setting_reaches_the_worker() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let dry =
        v1::Dry { multiplier: 0.8, base: None, allowed_length: Some(3), sequence_breakers: vec!["".into()] };
    let sampling = v1::Sampling {
        temperature: Some(0.5),
        top_k: Some(40),
        top_p: Some(0.9),
        min_p: Some(0.1),
        seed: Some(9),
        repetition_penalty: Some(1.1),
        frequency_penalty: Some(0.2),
        presence_penalty: Some(0.3),
        lz_penalty: Some(0.4),
        dry: Some(dry),
        logit_bias: [(447, -100.0), (3, 1.5)].into(),
        adaptive: true,
        ignore_model_defaults: false,
        bad_words: vec!["7".into()],
        allowed_token_ids: Vec::new(),
    };
    let tool = v1::Tool {
        name: "f".into(),
        description: "Does.".into(),
        parameters: "{}".into(),
        ..Default::default()
    };
    let chat = v1::ChatOptions {
        tools: vec![tool],
        thinking_budget: Some(7),
        template_variables: r#"{"open_thinking": true}"#.into(),
        ..Default::default()
    };
    let request = GenerateRequest {
        messages: vec![message("user", "Hi")],
        chat: Some(chat),
        sampling: Some(sampling),
        max_tokens: Some(3),
        min_tokens: 2,
        stop: vec!["END".into()],
        stop_token_ids: vec![5],
        ignore_eos: true,
        stop_on_repetition: true,
        n: Some(2),
        top_logprobs: 4,
        constraint: Some(v1::Constraint { kind: Some(v1::constraint::Kind::Regex("a+".into())) }),
        keep_special_tokens: true,
        priority: v1::Priority::Interactive.into(),
        tenant: "acme".into(),
        cache_salt: "salt".into(),
        request_id: "mine".into(),
        ..Default::default()
    };
    router.generate(request).await;

    let (start, job) = worker.state().starts[0].clone();
    assert_eq!(start.request_id, "mine");
    assert_eq!((job.priority, job.cache_root), (Priority::Interactive, PageHash::root("acme", "salt")));
    let generation = last_generation(&worker);
    let sampling = Sampling {
        temperature: 0.5,
        top_k: 40,
        top_p: 0.9,
        min_p: 0.1,
        seed: 9,
        repetition_penalty: 1.1,
        frequency_penalty: 0.2,
        presence_penalty: 0.3,
        lz_penalty: 0.4,
        dry: Some(Dry { multiplier: 0.8, base: 1.75, allowed_length: 3, sequence_breakers: Vec::new() }),
        logit_bias: vec![(TokenId(3), 1.5), (TokenId(447), -100.0)],
        adaptive: true,
        banned_runs: ["7", " 7"].map(|word| encode(word).into_iter().map(TokenId).collect()).into(),
        allowed_tokens: Vec::new(),
    };
    let stopping = Stopping {
        max_tokens: Some(3),
        context_limit: 4096,
        min_tokens: 2,
        strings: vec!["END".into()],
        tokens: vec![TokenId(5)],
        ignore_eos: true,
        on_repetition: true,
    };
    assert_eq!((generation.sampling, generation.stopping), (sampling, stopping));
    assert_eq!(
        (generation.choices.len(), generation.logprobs, generation.thinking_budget),
        (2, Some(4), Some(7))
    );
    assert_eq!(generation.constraint, Some(Constraint::Regex("a+".into())));
    assert!(generation.reasoning_open && generation.keep_special_tokens);
    let tools = generation.tools.unwrap();
    assert_eq!((tools.tools.len(), tools.choice, tools.strict), (1, ToolChoice::Auto, true));
}

#[tokio::test]
async fn the_models_defaults_fill_what_is_unset_unless_they_are_ignored() {
    let defaults = ModelDefaults {
        temperature: Some(0.6),
        top_k: Some(20),
        max_new_tokens: Some(4),
        ..Default::default()
    };
    let worker = FakeWorker::with(|state| (state.card.defaults, state.card.context_length) = (defaults, 32));
    let router = TestRouter::start(&[&worker]).await;
    for (ignore_model_defaults, min_tokens, expected) in
        [(false, 0, (0.6, 5, Some(4))), (false, 6, (0.6, 5, Some(6))), (true, 0, (1.0, 5, None))]
    {
        let sampling = Some(v1::Sampling { top_k: Some(5), ignore_model_defaults, ..Default::default() });
        let transcript =
            router.generate(GenerateRequest { sampling, max_tokens: None, min_tokens, ..request(0) }).await;
        let Generation { sampling, stopping, .. } = last_generation(&worker);
        assert_eq!((sampling.temperature, sampling.top_k, stopping.max_tokens), expected);
        assert!(sampling.seed == transcript.started().seed && sampling.seed < 1 << 53);
    }
    let ids: Vec<_> = worker.state().starts.iter().map(|(start, _)| start.request_id.clone()).collect();
    assert!(ids[0] != ids[1] && !ids[0].is_empty(), "request ids are generated: {ids:?}");

    let models = router.client().list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
    let sampling = v1::Sampling { temperature: Some(0.6), top_k: Some(20), ..Default::default() };
    let expected = v1::Model {
        name: "tiny".into(),
        architecture: "qwen3".into(),
        context_length: 32,
        vocab_size: 448,
        default_sampling: Some(sampling),
        ready_workers: 1,
        revision: "one".into(),
        base_model: String::new(),
        kind: v1::ModelKind::Generator.into(),
        takes_images: false,
        max_input_tokens: 32,
    };
    assert_eq!(models, [expected]);
}

#[tokio::test]
async fn each_ending_says_what_matched_and_sends_no_part_of_it() {
    let worker = FakeWorker::with(|state| state.pool_tokens = 32);
    let router = TestRouter::start(&[&worker]).await;
    let letter_c = letters(0, 0, 3)[2];
    let stop = |stops: &[&str], max_tokens| GenerateRequest {
        stop: stops.iter().map(|&stop| stop.into()).collect(),
        ..request(max_tokens)
    };
    let small_pool = GenerateRequest { prompt: None, prompt_token_ids: vec![9; 29], ..request(99) };
    for (request, text, reason, matched) in [
        (stop(&["zz", "def"], 20), "abc", FinishReason::Stop, Some(Matched::Stop("def".into()))),
        (stop(&["def"], 5), "abcde", FinishReason::MaxTokens, None),
        (
            GenerateRequest { stop_token_ids: vec![letter_c], ..request(20) },
            "ab",
            FinishReason::Stop,
            Some(Matched::StopTokenId(letter_c)),
        ),
        (small_pool, "abc", FinishReason::ContextFull, None),
    ] {
        let choice = router.generate(request).await.choices.remove(0);
        assert_eq!((&*choice.text, choice.reason()), (text, reason));
        assert_eq!(choice.finished.unwrap().matched, matched);
    }
}

#[tokio::test]
async fn complete_collects_reasoning_and_tool_calls() {
    let call =
        |name| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"x\": 1}}}}\n</tool_call>");
    let script = format!("<think>hm</think>Sure.{}\n{}", call("f"), call("g")).leak();
    let worker = FakeWorker::with(|state| state.script = Some(script));
    let router = TestRouter::start(&[&worker]).await;
    let tools = ["f", "g"].map(|name| v1::Tool { name: name.into(), ..Default::default() }).into();
    let chat = Some(v1::ChatOptions { tools, ..Default::default() });
    let request =
        GenerateRequest { prompt: None, messages: vec![message("user", "Go")], chat, ..request(500) };

    let reply = router.client().complete(request.clone()).await.unwrap().into_inner();
    let choice = &reply.choices[0];
    let streamed = router.generate(request).await.choices.remove(0);
    assert_eq!(
        (&*choice.reasoning, &*choice.text, streamed.reason()),
        ("hm", "Sure.", FinishReason::ToolCalls)
    );
    assert_eq!((&choice.token_ids, &choice.finished), (&streamed.tokens, &streamed.finished));
    let calls: Vec<_> =
        choice.tool_calls.iter().cloned().map(|call| [call.id, call.name, call.arguments]).collect();
    assert_eq!(calls, streamed.calls);
    assert_eq!([&calls[0][1..], &calls[1][1..]], [["f", r#"{"x": 1}"#], ["g", r#"{"x": 1}"#]]);
    assert_eq!(reply.summary.unwrap().reasoning_tokens as usize, encode("hm").len());
}

#[tokio::test]
async fn logprobs_come_with_each_token_and_best_of_ranks_by_their_sum() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let prompt = encode("Hello").len();
    let sum = |choice| {
        (prompt..).zip(letters(0, choice, 6)).map(|(at, token)| f64::from(logprob(token, at))).sum::<f64>()
    };

    let choice = router.generate(GenerateRequest { top_logprobs: 2, ..request(6) }).await.choices.remove(0);
    let first = &choice.logprobs[0];
    assert_eq!((choice.logprobs.len(), choice.finished.unwrap().logprob), (6, Some(sum(0))));
    assert_eq!(
        (&*first.token, &*first.bytes, first.logprob),
        ("a", &b"a"[..], logprob(first.token_id, prompt))
    );
    assert_eq!(first.top.iter().map(|other| &*other.token).collect::<Vec<_>>(), ["a", "b"]);

    let request = GenerateRequest { n: Some(2), best_of: Some(5), ..request(6) };
    let reply = router.client().complete(request).await.unwrap().into_inner();
    let mut ranked: Vec<u32> = (0..5).collect();
    ranked.sort_by(|&one, &other| sum(other).total_cmp(&sum(one)));
    assert_ne!(ranked[..2], [0, 1], "the test needs a ranking that changes the order");
    assert_eq!((reply.choices.len(), reply.summary.unwrap().completion_tokens), (2, 30));
    for (choice, &index) in reply.choices.iter().zip(&ranked) {
        assert_eq!((&choice.token_ids, choice.logprobs.len()), (&letters(0, index, 6), 0));
        assert_eq!(choice.finished.as_ref().unwrap().logprob, Some(sum(index)));
    }
}

#[tokio::test]
async fn tokenize_gives_the_tokens_that_generate_runs() {
    let worker = FakeWorker::with(|state| state.card.context_length = 400);
    let router = TestRouter::start(&[&worker]).await;
    let turn = [message("user", &"q".repeat(20)), message("assistant", "a")];
    let messages: Vec<_> = turn.into_iter().cycle().take(21).collect();
    let chat = Some(v1::ChatOptions { truncate_history: true, ..Default::default() });

    let tokenize =
        v1::TokenizeRequest { messages: messages.clone(), chat: chat.clone(), ..Default::default() };
    let tokenized = router.client().tokenize(tokenize).await.unwrap().into_inner();
    let generate = GenerateRequest {
        prompt: None,
        messages,
        chat,
        max_tokens: None,
        stop: vec!["a".into()],
        ..request(0)
    };
    let dropped = router.generate(generate).await.summary().dropped_messages as usize;
    assert_eq!(worker.last_job().prompt.iter().map(|token| token.0).collect::<Vec<_>>(), tokenized.token_ids);
    assert!(dropped > 0 && tokenized.token_ids.len() <= 400 - 256);
    assert_eq!(tokenized.text.matches("<|im_end|>").count(), 21 - dropped);

    for keep_special_tokens in [true, false] {
        let request = v1::DetokenizeRequest {
            token_ids: tokenized.token_ids.clone(),
            keep_special_tokens,
            ..Default::default()
        };
        let text = router.client().detokenize(request).await.unwrap().into_inner().text;
        assert_eq!(text == tokenized.text, keep_special_tokens);
    }
}

#[tokio::test]
async fn a_workers_verdict_on_a_job_reaches_its_caller_alone() {
    let worker = FakeWorker::with(|state| state.failure = Some(Error::invalid("the schema uses `not`")));
    let router = TestRouter::start(&[&worker]).await;
    check_error(&router.refusal(request(3)).await, Code::InvalidArgument, "INVALID_REQUEST", "uses `not`");
    assert_eq!(router.generate(request(3)).await.choices[0].text, "abc");
}

#[tokio::test]
async fn a_dropped_call_is_cancelled_at_its_worker() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let stream = router.open(request(100)).await.unwrap();
    let mut client = router.client();
    let unary = tokio::spawn(async move { client.complete(request(100)).await });
    until(async || router.fleet().await.workers[0].running == 2).await;
    drop(stream);
    unary.abort();
    until(async || router.fleet().await.workers[0].used_pages == 0).await;
    assert_eq!(worker.state().links, 1);
}

#[tokio::test]
async fn nearly_equal_pools_share_one_context_limit() {
    let workers = [128, 1008, 1024].map(|tokens| FakeWorker::with(|state| state.pool_tokens = tokens));
    let router = TestRouter::start(&workers.each_ref()).await;
    let listed = router.client().list_models(v1::ListModelsRequest {}).await.unwrap().into_inner();
    assert_eq!(listed.models[0].context_length, 1008);
}

#[tokio::test]
async fn the_context_limit_leaves_every_cache_group_its_pages() {
    use baton_core::{CacheKind, Window};
    let sliding = CacheKind::Sliding(Window { size: 32, sinks: 0 });
    // Of the 64 pages, a window takes 3 and two states take 20. The full groups share the rest.
    for (groups, pages) in [
        (vec![sliding, CacheKind::Full, CacheKind::Full], 30),
        (vec![CacheKind::Full, CacheKind::Full, CacheKind::State { pages: 10 }], 22),
    ] {
        let worker = FakeWorker::with(|state| (state.pool_tokens, state.cache_groups) = (1024, groups));
        let router = TestRouter::start(&[&worker]).await;
        let listed = router.client().list_models(v1::ListModelsRequest {}).await.unwrap().into_inner();
        assert_eq!(listed.models[0].context_length, pages * 16);
        assert_eq!(router.fleet().await.workers[0].total_pages, 64);
    }
}

#[tokio::test]
async fn a_history_that_fits_is_kept_though_max_tokens_is_the_whole_context() {
    let worker = FakeWorker::with(|state| state.card.context_length = 400);
    let router = TestRouter::start(&[&worker]).await;
    let messages = vec![message("user", "q"), message("assistant", "a"), message("user", "q")];
    let chat = Some(v1::ChatOptions { truncate_history: true, ..Default::default() });
    let asked = GenerateRequest { prompt: None, messages, chat, ..request(400) };
    assert_eq!(router.generate(asked).await.summary().dropped_messages, 0);
}
