use baton_core::*;
use prost::Message;

use super::*;

fn over_the_wire<M: Message + Default>(message: M) -> M {
    M::decode(message.encode_to_vec().as_slice()).unwrap()
}

const FILTERS: Filters = Filters { temperature: 0.7, top_k: 40, top_p: 0.9, min_p: 0.05 };

fn adapter() -> AdapterSpec {
    AdapterSpec { digest: AdapterDigest([7; 16]), source: "/sql".into(), bytes: 9 }
}

fn job(task: Task) -> JobSpec {
    JobSpec {
        prompt: tokens(vec![1, 2]),
        media: Vec::new(),
        cache_root: PageHash::root("a", "b"),
        adapter: None,
        priority: Priority::Batch,
        task,
    }
}

/// A job with one image for each of these sizes.
fn with_images(sizes: &[usize]) -> JobSpec {
    let image = |(start, &size): (u32, &usize)| {
        let bytes: Vec<u8> = (0..size).map(|at| (at % 251) as u8 ^ start as u8).collect();
        let spans = vec![MediaSpan { start, rows: 2, columns: 3 }; 2];
        Media { kind: MediaKind::Image, digest: MediaDigest::of(&bytes), bytes: bytes.into(), spans }
    };
    JobSpec { media: (0..).zip(sizes).map(image).collect(), ..job(Task::Generate(Box::default())) }
}

#[test]
fn every_kind_of_job_arrives_as_it_was_sent() {
    let mut tasks = vec![
        Task::Score(Scoring { first_position: 1, top_logprobs: 2, raw_logits: true, processed: None }),
        Task::Score(Scoring { processed: Some(FILTERS), ..Scoring::default() }),
        Task::Embed(Pooling::Mean),
        Task::Embed(Pooling::Last),
        Task::Embed(Pooling::First),
        Task::Rerank { second_segment: 0 },
        Task::Rerank { second_segment: 1 },
        Task::Generate(Box::default()),
    ];
    for (constraint, choice) in [
        (Constraint::JsonSchema("{}".into()), ToolChoice::Auto),
        (Constraint::Regex(String::new()), ToolChoice::Required),
        (Constraint::Lark("start: /a/".into()), ToolChoice::Named("f".into())),
    ] {
        let tools = vec![Tool { name: "f".into(), parameters: "{}".into() }];
        tasks.push(Task::Generate(Box::new(Generation {
            choices: vec![Some(vec![]), None, Some(tokens(vec![3]))],
            sampling: Sampling {
                dry: Some(Dry::default()),
                logit_bias: vec![(TokenId(4), -1.5)],
                ..Sampling::default()
            },
            stopping: Stopping { max_tokens: Some(5), tokens: tokens(vec![6]), ..Stopping::default() },
            logprobs: Some(0),
            processed_logprobs: true,
            constraint: Some(constraint),
            tools: Some(ToolUse { tools, choice, single_call: true, strict: true, described: true }),
            reasoning_open: true,
            thinking_budget: Some(0),
            keep_special_tokens: true,
            diffusion: None,
        })));
    }
    use Remasking::*;
    for remasking in [Sequential, Static, Dynamic(0.0), EntropyBounded(0.5), Random] {
        let mask_token = TokenId(9);
        let unmask_steps = vec![vec![], vec![2, 1]];
        let diffusion =
            Some(Diffusion { block_length: 4, denoising_steps: 3, remasking, mask_token, unmask_steps });
        tasks.push(Task::Generate(Box::new(Generation { diffusion, ..Generation::default() })));
    }
    let adapted = JobSpec { adapter: Some(adapter()), ..job(Task::Embed(Pooling::Last)) };
    for sent in tasks.into_iter().map(job).chain([adapted, with_images(&[3, 40])]) {
        assert_eq!(over_the_wire(wire::Start::new(7, &sent)).take_job(), Ok(sent));
    }
}

#[test]
fn a_start_carries_the_least_version_that_it_needs() {
    let start = wire::Start::new(7, &job(Task::Generate(Box::default())));
    assert_eq!(start.version, 1);
    assert_eq!(start.even_if_draining().version, 2);
    let sampling = Sampling { allowed_tokens: vec![TokenId(1)], ..Sampling::default() };
    let restricted = job(Task::Generate(Box::new(Generation { sampling, ..Generation::default() })));
    assert_eq!(wire::Start::new(7, &restricted).version, 3);
    for job in [
        JobSpec { adapter: Some(adapter()), ..job(Task::Embed(Pooling::Last)) },
        job(Task::Generate(Box::new(Generation { processed_logprobs: true, ..Generation::default() }))),
        job(Task::Score(Scoring { processed: Some(FILTERS), ..Scoring::default() })),
    ] {
        assert_eq!(wire::Start::new(7, &job).even_if_draining().version, 5);
    }
    for job in [with_images(&[1]), job(Task::Embed(Pooling::First)), job(Task::Rerank { second_segment: 1 })]
    {
        assert_eq!(wire::Start::new(7, &job).even_if_draining().version, 6);
    }
}

#[test]
fn large_files_go_ahead_of_their_start_in_pieces_that_share_their_bytes() {
    let mut incoming = IncomingFiles::default();
    let cases = [(&[9, 100_000][..], 0), (&[100_000; 2], 2), (&[300_000, 1, 128 << 10], 5)];
    for (id, (sizes, count)) in (1..).zip(cases) {
        let sent = with_images(sizes);
        let mut start = wire::Start::new(id, &sent);
        let pieces = start.take_file_pieces();
        assert_eq!(pieces.len(), count);
        assert!(pieces.first().is_none_or(|first| first.contents.as_ptr() == sent.media[0].bytes.as_ptr()));
        // The piece of a start that never came is left over.
        incoming.add(wire::FilePiece { id: 99, media: 0, contents: "lost".into() });
        for piece in pieces {
            incoming.add(over_the_wire(piece));
            // Other jobs start and end between the pieces.
            let mut other = wire::Start::new(50, &with_images(&[4]));
            incoming.complete(&mut other);
            assert_eq!(other.take_job(), Ok(with_images(&[4])));
            incoming.cancel(50);
        }
        let mut start = over_the_wire(start);
        incoming.complete(&mut start);
        assert!(start.take_job() == Ok(sent), "{sizes:?}");
    }
}

#[test]
fn the_cards_and_the_speed_of_encoders_arrive_as_they_were_sent() {
    let families = [ImageFamily::Idefics3, ImageFamily::Qwen3Vl, ImageFamily::Gemma3];
    let kinds = [ModelKind::Generator, ModelKind::Embedder, ModelKind::Reranker];
    let poolings = [Pooling::Last, Pooling::Mean, Pooling::First];
    for index in 0..3 {
        let mut hello = grouped(&[]);
        hello.load.encoder_cost = EncoderCost { per_token: 0.5, per_pair: 0.25 };
        hello.card.kind = kinds[index];
        hello.card.is_encoder = index > 0;
        hello.card.images =
            Some(ImageCard { family: families[index], token: TokenId(5), token_pixels: 32, tile_tokens: 64 });
        hello.card.embedding = Some(EmbeddingCard {
            pooling: poolings[index],
            normalizes: index == 1,
            max_tokens: 256,
            prefix: "query: ".into(),
            lowercases: index == 2,
        });
        assert_eq!(over_the_wire(wire::Hello::from(hello.clone())).try_into(), Ok(hello));
    }
}

#[test]
fn adapters_and_checkpoints_arrive_as_they_were_sent_unless_a_digest_is_cut() {
    let adapters = vec![
        AdapterEntry { name: "sql".into(), stamp: 0, adapter: Some(adapter()) },
        AdapterEntry { name: "gone".into(), stamp: 5, adapter: None },
    ];
    let residences = [Residence::Absent, Residence::Host, Residence::Device]
        .map(|residence| AdapterResidence { digest: adapter().digest, residence })
        .to_vec();
    let checkpoint = Checkpoint { source: "/step-2".into(), revision: "two".into(), stamp: 6 };
    let hello = Hello {
        adapter_slots: 8,
        adapters: adapters.clone(),
        residences: residences.clone(),
        started_at: 4,
        first_revision: "one".into(),
        switched_to: Some(checkpoint.clone()),
        ..grouped(&[])
    };
    assert_eq!(over_the_wire(wire::Hello::from(hello.clone())).try_into(), Ok(hello));

    let failure = Err(Error::new(Reason::BadSource, "no"));
    let outcomes = [Ok(Found::Adapter(adapter())), Ok(Found::Checkpoint(checkpoint)), failure];
    let answers = (0..).zip(outcomes).map(|(id, outcome)| Answer { id, outcome }).collect();
    let update = Update { adapters, residences, answers, ..Update::default() };
    let mut message = over_the_wire(wire::Update::from(update.clone()));
    assert_eq!(message.clone().try_into(), Ok(update));
    message.residences[0].digest.pop();
    assert!(Update::try_from(message).unwrap_err().message.contains("adapter digest"));
}

#[test]
fn a_job_from_a_newer_link_fails_instead_of_losing_fields() {
    let mut start = wire::Start {
        version: Version::NEWEST.0 + 1,
        ..wire::Start::new(7, &job(Task::Embed(Pooling::Last)))
    };
    assert!(start.take_job().unwrap_err().message.contains("upgrade the workers"));
}

#[test]
fn every_kind_of_report_arrives_as_it_was_sent() {
    let top = vec![TokenLogprob { token: TokenId(1), logprob: -0.5 }];
    let drawn = Drawn { token: TokenId(0), logprob: Some(0.0), top: top.clone(), certainty: None };
    let mut reports = vec![
        Report::Accepted,
        Report::Refused,
        Report::Began { cached_tokens: 0 },
        Report::Token { choice: 1, drawn, ending: Some(Ending::StopString(0)), unmask_step: Some(3) },
        Report::Scored(Scored { position: 1, token: Some(top[0]), top, logits: vec![1.0] }),
        Report::Embedded(vec![0.6, 0.8]),
        Report::Failed(Error::invalid("no")),
    ];
    use Ending::*;
    let endings = [EndOfSequence, StopToken(TokenId(9)), MaxTokens, ContextFull, ToolCalls, Repetition];
    reports.extend(endings.map(|ending| Report::Ended { choice: 2, ending }));
    let mut load = Load { used_pages: 3, ..Load::default() };
    load.classes[2].running = 4;
    load.cost.other_experts = Some(OtherExperts { total: 0.02, token_share: 0.0625 });
    let pages = vec![PageEvent::Stored(Tier::Device, 1), PageEvent::Evicted(Tier::Device, 1)];
    let sent = Update {
        reports: (0..).zip(reports).collect(),
        pages,
        load,
        draining: true,
        prefetched: vec![9],
        ..Update::default()
    };
    assert_eq!(over_the_wire(wire::Update::from(sent.clone())).try_into(), Ok(sent));
}

#[test]
fn a_router_that_knows_no_tiers_hears_only_of_the_device() {
    let pages = vec![
        PageEvent::Evicted(Tier::Device, 1),
        PageEvent::Stored(Tier::Host, 1),
        PageEvent::Evicted(Tier::Host, 2),
        PageEvent::Stored(Tier::Disk, 2),
    ];
    let tier_pages = TierPages { host: 1, disk: 2 };
    let copy_rates = CopyRates { host: 3.0, disk: 2.0, peer: 1.0, adapter: 4.0 };
    let sent =
        Update { pages, load: Load { tier_pages, copy_rates, ..Load::default() }, ..Update::default() };
    let message = over_the_wire(wire::Update::from(sent.clone()));
    assert_eq!((&message.pages[..], &message.stored[..]), (&[1][..], &[false][..]));
    assert_eq!(message.try_into(), Ok(sent));
}

#[test]
fn a_peer_and_a_prefetch_arrive_as_they_were_sent_and_bad_ones_are_told_apart() {
    let peer = Peer { address: "[::1]:7001".parse().unwrap(), tokens: 32 };
    let mut start =
        over_the_wire(wire::Start::new(7, &job(Task::Generate(Box::default()))).fetching_from(peer));
    assert_eq!((start.version, start.take_peer()), (4, Some(peer)));
    start.peer = Some(wire::Peer { address: "nowhere".into(), tokens: 32 });
    assert_eq!(start.take_peer(), None);

    let sent = Prefetch { id: 8, peer, pages: vec![PageHash::root("a", ""), PageHash::root("b", "")] };
    let mut message = over_the_wire(wire::Prefetch::from(sent.clone()));
    assert_eq!(message.clone().try_into(), Ok(sent));
    message.pages.pop();
    assert!(Prefetch::try_from(message).unwrap_err().message.contains("page hashes"));
}

#[test]
fn a_hello_with_no_pool_is_malformed() {
    let mut hello = Hello { pages: vec![5], ..Hello::default() };
    assert!(Hello::try_from(wire::Hello::from(hello.clone())).is_err());
    hello.capacity = Capacity { page_tokens: 16, pages: 1, slots: 1, step_tokens: 1 };
    hello.role = Role::Decode;
    hello.page_bytes = 4096;
    hello.tier_capacity = TierPages { host: 3, disk: 4 };
    hello.host_pages = vec![6];
    hello.disk_pages = vec![7];
    hello.card.diffusion = Some(BlockDiffusion { block_size: 4, mask_token: TokenId(9) });
    hello.card.format = OutputFormat { reasoning: ReasoningFormat::ThinkTags, tools: ToolFormat::Mistral };
    assert_eq!(over_the_wire(wire::Hello::from(hello.clone())).try_into(), Ok(hello));
}

/// A worker with 1,000 pages of 16 tokens, half of them in use and a quarter cached.
fn grouped(cache_groups: &[CacheKind]) -> Hello {
    let narrow = Some(AttentionCost { per_context: 1.0, per_pair: 2.0, window: 64 });
    let cost = StepCost { narrow, per_row: 3.0, ..StepCost::default() };
    Hello {
        capacity: Capacity { page_tokens: 16, pages: 1000, slots: 1, step_tokens: 1 },
        load: Load { used_pages: 500, cached_pages: 250, cost, ..Load::default() },
        cache_groups: cache_groups.to_vec(),
        ..Hello::default()
    }
}

#[test]
fn a_router_that_knows_no_groups_sees_a_pool_as_long_as_the_longest_sequence_and_as_full_as_the_true_one() {
    let full = CacheKind::Full;
    let sliding = CacheKind::Sliding(Window { size: 300, sinks: 0 });
    let state = CacheKind::State { pages: 100 };
    for (groups, pages) in [
        (&[full][..], 1000),
        (&[sliding, sliding], 1000),
        // A window takes 20 pages.
        (&[sliding, sliding, sliding, sliding, sliding, full], 900),
        (&[full, full, full, full, full, sliding], 196),
        // A sequence's two states take 200.
        (&[full, state], 800),
        (&[full, full, state], 400),
    ] {
        let hello = grouped(groups);
        let update = Update { load: hello.load, ..Update::default() };
        let sent_hello = over_the_wire(wire::Hello::from(hello.clone()));
        let message = over_the_wire(PoolScale::of(&hello).message(update.clone())).message;
        let Some(wire::link_response::Message::Update(sent_update)) = message else { panic!("{message:?}") };

        assert_eq!(sent_hello.capacity.unwrap().pages, pages);
        for load in [&sent_hello.load, &sent_update.load].map(|load| load.as_ref().unwrap()) {
            assert_eq!([load.used_pages, load.cached_pages], [pages / 2, pages / 4]);
        }
        assert_eq!(sent_hello.try_into(), Ok(hello));
        assert_eq!(sent_update.try_into(), Ok(update));
    }
}

#[test]
fn a_hello_with_cache_groups_that_no_worker_could_have_is_malformed() {
    let full = wire::CacheGroup::default();
    let sliding = |span| wire::CacheGroup { window: Some(wire::Window { span, sinks: 4 }), ..full };
    let state = |pages| wire::CacheGroup { state_pages: Some(pages), ..full };
    let read = |cache_groups| Hello::try_from(wire::Hello { cache_groups, ..grouped(&[]).into() });
    for (cache_groups, fault) in [
        (vec![sliding(0)], "window"),
        (vec![full; 1025], "cache groups"),
        (vec![full, state(0)], "state size: it is 0 pages"),
        (vec![full, state(500)], "state size: it is 500 pages, in a pool of 1000"),
        (vec![full, state(u32::MAX)], "state size"),
        (vec![state(5)], "order"),
        (vec![full, state(5), full], "order"),
        (vec![full, state(5), state(5)], "order"),
        (vec![full, wire::CacheGroup { state_pages: Some(5), ..sliding(8) }], "cache group: one has both"),
    ] {
        let message = read(cache_groups).unwrap_err().message;
        assert!(message.starts_with(&format!("a link message has no valid {fault}")), "{message}");
    }
    assert_eq!(read(vec![full, state(499)]).unwrap().cache_groups[1], CacheKind::State { pages: 499 });
}

#[test]
fn a_format_that_the_first_release_lacks_travels_in_a_field_that_it_ignores() {
    let format = OutputFormat { reasoning: ReasoningFormat::Gemma4, tools: ToolFormat::Granite };
    let card = ModelCard { format, ..ModelCard::default() };
    let sent = wire::ModelCard::from(card.clone());
    assert_eq!((sent.reasoning_format, sent.tool_format), (0, 0));
    assert_eq!(ModelCard::try_from(sent).unwrap(), card);
}
