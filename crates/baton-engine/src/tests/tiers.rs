//! Pages that leave the pool and come back, from lower tiers and from another engine.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use proptest::prelude::*;

use super::property::{Action, action, adapter_slots, config, image_setup, model};
use super::states::{HYBRID, STATE_PAGES, reply_of};
use super::toy::ToyPage;
use super::*;

/// Which pages get lost on their way, and how late the others come.
#[derive(Clone, Copy, Debug)]
struct Faults {
    seed: u64,
    /// One page in this many never arrives, as one that fails its checksum does not. 0 loses none.
    loss_odds: u64,
    /// The most steps that a page is late.
    most_delay: u64,
    /// Whether the tiers go on claiming a page that they failed to give.
    keeps_claiming: bool,
}

const SOUND: Faults = Faults { seed: 0, loss_odds: 0, most_delay: 0, keeps_claiming: false };

/// Holds the newest `capacity` pages that it was offered.
struct ToyTiers {
    capacity: usize,
    /// Whether it takes pages as they are stored, like a disk, and not only as they are evicted.
    writes_through: bool,
    pages: Mutex<VecDeque<(PageName, ToyPage)>>,
}

impl ToyTiers {
    fn get(&self, name: PageName) -> Option<ToyPage> {
        self.pages.lock().unwrap().iter().find(|(held, _)| *held == name).map(|(_, page)| page.clone())
    }

    fn forget(&self, name: PageName) {
        self.pages.lock().unwrap().retain(|(held, _)| *held != name);
    }

    fn save(&self, toy: &Toy, pages: &[CachedPage]) {
        for &CachedPage { name, id } in pages {
            let page = toy.read_page(id);
            assert!(self.get(name).is_none_or(|earlier| earlier == page), "one name for two pages");
            self.forget(name);
            let mut held = self.pages.lock().unwrap();
            held.push_front((name, page));
            held.truncate(self.capacity);
        }
    }
}

impl TierIndex for ToyTiers {
    fn holds(&self, name: PageName) -> bool {
        self.get(name).is_some()
    }
}

impl Tiers<Toy> for ToyTiers {
    fn stored(&self, toy: &mut Toy, pages: &[CachedPage]) -> Result<(), DeviceError> {
        self.save(toy, if self.writes_through { pages } else { &[] });
        Ok(())
    }

    fn evicting(&self, toy: &mut Toy, pages: &[CachedPage]) -> Result<(), DeviceError> {
        self.save(toy, pages);
        Ok(())
    }
}

/// Something on its way to the engine.
enum Delivery {
    Page(Arrival, ToyPage),
    EndOfLoad(LoadId),
    EndOfFetch(JobKey),
}

/// An engine, and the owner that moves its pages.
struct TieredRun {
    run: Run,
    tiers: Arc<ToyTiers>,
    faults: Faults,
    steps: u64,
    /// The deliveries on their way, each with the step at which it comes.
    on_the_way: Vec<(u64, Delivery)>,
}

impl TieredRun {
    fn new(run: Run, capacity: usize, writes_through: bool, faults: Faults) -> Self {
        let tiers = Arc::new(ToyTiers { capacity, writes_through, pages: Mutex::default() });
        let run = Run { engine: run.engine.with_tiers(tiers.clone()), ..run };
        Self { run, tiers, faults, steps: 0, on_the_way: Vec::new() }
    }

    fn roll(&mut self, sides: u64) -> u64 {
        self.faults.seed = NoiseKey::new(self.faults.seed, 0, 0).0;
        self.faults.seed % sides
    }

    /// Sends the pages that are not lost, in any order, and `end` after them.
    fn send(&mut self, pages: Vec<(Arrival, ToyPage)>, end: Delivery) {
        let Faults { loss_odds, most_delay, keeps_claiming, .. } = self.faults;
        for (arrival, page) in pages {
            if loss_odds == 0 || self.roll(loss_odds) > 0 {
                let due = self.steps + self.roll(most_delay + 1);
                self.on_the_way.push((due, Delivery::Page(arrival, page)));
            } else if !keeps_claiming {
                self.tiers.forget(arrival.name);
            }
        }
        self.on_the_way.push((self.steps + most_delay, end));
    }

    /// Adds a job that fetches what `peer` has of its pages first.
    fn add_fetching(&mut self, job: Job, peer: &mut Run) -> u64 {
        let key = JobKey { link: 0, id: self.run.jobs.len() as u64 };
        self.run.engine.hold(key, job.prompt.len());
        self.run.add(job);
        let mut names = Vec::new();
        for hashes in self.run.engine.cacheable_chains(key) {
            let chain = PageChain::new(self.run.engine.paging(), &hashes);
            let asked: Vec<_> = chain.kv_names().chain(chain.snapshots_after(0)).collect();
            peer.engine.find_pages(&asked);
            names.extend(
                chain.kv_names().chain(chain.prefix(peer.engine.longest_hit(&hashes)).snapshot_names()),
            );
        }
        let mut pages = Vec::new();
        let copy_out = |toy: &mut Toy, places: &[Option<PageId>]| {
            for (&name, place) in names.iter().zip(places) {
                pages.extend(place.map(|id| (Arrival { name, load: None }, toy.read_page(id))));
            }
            Ok(())
        };
        peer.engine.send_pages(&names, copy_out).unwrap();
        self.send(pages, Delivery::EndOfFetch(key));
        key.id
    }

    fn step(&mut self) {
        for PageLoad { id, names } in std::mem::take(&mut self.run.loads) {
            let held = |name| Some((Arrival { name, load: Some(id) }, self.tiers.get(name)?));
            self.send(names.into_iter().filter_map(held).collect(), Delivery::EndOfLoad(id));
        }
        let mut arrivals = Vec::new();
        let mut pages = Vec::new();
        let mut ends = Vec::new();
        for (_, delivery) in self.on_the_way.extract_if(.., |(due, _)| *due <= self.steps) {
            match delivery {
                Delivery::Page(arrival, page) => {
                    arrivals.push(arrival);
                    pages.push(page);
                }
                end => ends.push(end),
            }
        }
        let copy_in = |toy: &mut Toy, places: &[Option<PageId>]| {
            for (page, &place) in pages.iter().zip(places) {
                if let Some(id) = place {
                    toy.write_page(id, page);
                }
            }
            Ok(())
        };
        self.run.engine.receive_pages(&arrivals, copy_in).unwrap();
        for end in ends {
            match end {
                Delivery::EndOfLoad(id) => self.run.engine.finish_load(id),
                Delivery::EndOfFetch(key) => self.run.engine.resume(key),
                Delivery::Page(..) => unreachable!(),
            }
        }
        self.run.step();
        self.steps += 1;
        let is_expecting = !self.on_the_way.is_empty()
            || !self.run.loads.is_empty()
            || !self.run.loading_adapters.is_empty()
            || !self.run.images.decoding.is_empty();
        assert!(is_expecting || !self.run.engine.is_waiting_for_loads(), "the owner would sleep for ever");
    }

    fn finish(&mut self) {
        let is_over = |this: &Self| this.run.engine.is_idle() && this.on_the_way.is_empty();
        assert!((0..20_000).any(|_| (self.step(), is_over(self)).1), "the engine never ends");
        assert_eq!(self.run.engine.load().used_pages, 0);
    }

    fn run_alone(&mut self, job: Job) -> u32 {
        let id = self.run.add(job);
        self.finish();
        self.run.check(id);
        self.run.cached_tokens[&id]
    }
}

const MIXED: &[CacheKind] = &[CacheKind::Sliding(Window { size: 6, sinks: 2 }), CacheKind::Full];

fn prompt_of(family: u32, max_tokens: u32) -> Job {
    job((0..41).map(|at| (family + at) % toy::VOCAB), Priority::Standard, generate(1, max_tokens, None))
}

fn small_engine(kinds: &[CacheKind]) -> Run {
    Run::with_groups(kinds, Paging::new(4, kinds).most_pages(48) as u32, 4, EngineConfig::default())
}

#[test]
fn an_evicted_prefix_comes_back_as_a_hit() {
    for kinds in [DENSE, MIXED, HYBRID] {
        let mut tiered = TieredRun::new(small_engine(kinds), 100, false, SOUND);
        let hits = [0, 1, 0, 1].map(|family| tiered.run_alone(prompt_of(family, 3)));
        assert_eq!(hits, [0, 0, 40, 40], "{kinds:?}");
    }
}

#[test]
fn a_preempted_sequence_computes_no_whole_page_again() {
    let computed_tokens = |tier_pages| {
        let mut tiered = TieredRun::new(Run::new(36, 4, EngineConfig::default()), tier_pages, false, SOUND);
        let ids = [0, 1].map(|family| tiered.run.add(prompt_of(family, 90)));
        tiered.finish();
        ids.into_iter().for_each(|id| tiered.run.check(id));
        assert_eq!(tiered.run.engine.load().preemptions, 1);
        tiered.run.computed_tokens()
    };
    let least = 2 * (41 + 89);
    assert!(computed_tokens(100) <= least + 4 && computed_tokens(0) > least + 40);
}

#[test]
fn others_go_on_during_a_load_and_choices_share_it() {
    let slow = Faults { most_delay: 30, ..SOUND };
    let mut tiered = TieredRun::new(Run::new(60, 8, EngineConfig::default()), 200, false, slow);
    (0..8).for_each(|family| _ = tiered.run_alone(prompt_of(family, 3)));
    let loading =
        tiered.run.add(job((0..41).map(|at| at % toy::VOCAB), Priority::Standard, generate(4, 3, None)));
    let other = tiered.run.add(job([9, 9, 9], Priority::Standard, generate(1, 10, None)));
    tiered.step();
    assert_eq!(tiered.run.loads.len(), 1);
    (0..20).for_each(|_| tiered.step());
    assert_eq!((tiered.run.tokens(other), tiered.run.tokens(loading)), (10, 0));
    assert!(tiered.run.engine.is_waiting_for_loads());
    tiered.finish();
    tiered.run.check(loading);
    assert_eq!(tiered.run.cached_tokens[&loading], 40);
}

#[test]
fn a_tier_that_never_gives_what_it_claims_only_costs_time() {
    let lying = Faults { loss_odds: 1, keeps_claiming: true, ..SOUND };
    let mut tiered = TieredRun::new(small_engine(DENSE), 100, true, lying);
    let hits = [0, 1, 0].map(|family| tiered.run_alone(prompt_of(family, 7)));
    assert_eq!(hits, [0; 3]);
}

#[test]
fn a_held_job_closes_the_worker_to_nobody_and_starts_from_its_peers_pages() {
    for kinds in [DENSE, MIXED, HYBRID] {
        let mut peer = Run::with_groups(kinds, 60, 4, EngineConfig::default());
        peer.add(prompt_of(0, 30));
        (0..8).for_each(|_| peer.step());
        let run = Run::with_groups(kinds, 60, 4, EngineConfig::default());
        let mut tiered = TieredRun::new(run, 0, false, Faults { most_delay: 5, ..SOUND });
        let id = tiered.add_fetching(prompt_of(0, 30), &mut peer);
        let load = tiered.run.engine.load();
        assert!(load.waiting() == 1 && load.has_room(Priority::Standard));
        tiered.finish();
        tiered.run.check(id);
        assert_eq!(tiered.run.cached_tokens[&id], 40, "{kinds:?}");
    }
}

/// After how many tokens of `text` the tiers hold a whole snapshot.
fn snapshots_in(tiered: &TieredRun, text: &[u32]) -> Vec<usize> {
    let text = job(text.iter().copied(), Priority::Standard, generate(1, 1, None));
    let is_whole =
        |hash| PageName::of_snapshot(tiered.run.engine.paging(), hash).all(|name| tiered.tiers.holds(name));
    let ends = (4..).step_by(4).zip(page_hashes(&text));
    ends.filter(|&(_, hash)| is_whole(hash)).map(|(end, _)| end).collect()
}

#[test]
fn of_a_replys_snapshots_only_the_last_and_the_spaced_ones_reach_a_tier() {
    // The first pool is so small that each of them evicts another.
    for pages in [Paging::new(4, HYBRID).most_pages(100) as u32, 1000] {
        let run = Run::with_groups(HYBRID, pages, 4, EngineConfig::default());
        let mut tiered = TieredRun::new(run, 1000, true, SOUND);
        tiered.run_alone(job(20..34, Priority::Standard, generate(1, 80, None)));
        let text: Vec<u32> = (20..34).chain(reply_of(&tiered.run, 0)).collect();
        assert_eq!(snapshots_in(&tiered, &text), [8, 12, 80, 92], "in {pages} pages");
    }
}

#[test]
fn a_sequence_with_a_state_is_preempted_at_the_end_of_a_page_and_computes_nothing_again() {
    // In all but one of these, the two reach the ends of their pages in different steps.
    for longer in 41..45 {
        let run = Run::with_groups(HYBRID, 40 + 3 * STATE_PAGES, 4, EngineConfig::default());
        let mut tiered = TieredRun::new(run, 300, false, SOUND);
        tiered.run.add(job(100..100 + longer, Priority::Standard, generate(1, 90, None)));
        tiered.run.add(job(20..40, Priority::Standard, generate(1, 90, None)));
        tiered.finish();
        (0..2).for_each(|id| tiered.run.check(id));
        assert_eq!(tiered.run.engine.load().preemptions, 1);
        assert_eq!(tiered.run.computed_tokens(), longer as usize + 20 + 2 * 89);
    }
}

#[test]
fn a_sequence_that_moves_starts_at_its_last_page_though_the_old_worker_has_run_further() {
    let [mut old, new] = [(); 2].map(|()| Run::with_groups(HYBRID, 400, 4, EngineConfig::default()));
    let mut new = TieredRun::new(new, 0, false, SOUND);
    old.add(job(20..34, Priority::Standard, generate(1, 200, None)));
    let run_to = |old: &mut Run, tokens: usize| {
        while old.tokens(0) < tokens {
            old.step();
        }
        job((20..34).chain(reply_of(old, 0)), Priority::Standard, generate(1, 1, None))
    };
    // The first fetch stands for the prefetch.
    let first = new.add_fetching(run_to(&mut old, 20), &mut old);
    new.finish();
    let seen_by_router = run_to(&mut old, 40);
    run_to(&mut old, 55);
    old.engine.cancel(|_| true);
    let second = new.add_fetching(seen_by_router, &mut old);
    new.finish();
    new.run.check(second);
    assert_eq!([first, second].map(|id| new.run.cached_tokens[&id]), [32, 52]);
}

fn faults() -> impl Strategy<Value = Faults> {
    (any::<u64>(), prop_oneof![Just(0), 1..30u64], 0..6u64, any::<bool>()).prop_map(
        |(seed, loss_odds, most_delay, keeps_claiming)| Faults {
            seed,
            loss_odds,
            most_delay,
            keeps_claiming,
        },
    )
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn no_lost_or_late_page_changes_a_result_or_leaks(
        config in config(),
        kinds in model(),
        (spare_pages, slots) in (prop_oneof![3 => 0..12u32, 1 => 12..80u32], 1..8u32),
        (adapter_slots, images) in (adapter_slots(), image_setup()),
        (tier_pages, writes_through) in (0..150usize, any::<bool>()),
        faults in faults(),
        has_draft_model in prop::bool::weighted(0.2),
        actions in prop::collection::vec((action(), prop::bool::weighted(0.3)), 1..40),
    ) {
        let pages = Paging::new(4, &kinds).most_pages(80) as u32 + spare_pages;
        let mut peer = Run::with_adapters(&kinds, pages, slots, config.clone(), adapter_slots).with_images(images);
        let mut run = Run::with_adapters(&kinds, pages, slots, config, adapter_slots).with_images(images);
        if has_draft_model {
            run = run.with_draft_model(20, DENSE);
        }
        let mut tiered = TieredRun::new(run, tier_pages, writes_through, faults);
        let mut cancelled = HashMap::new();
        for (action, fetches) in actions {
            match action {
                Action::Add(job) if !tiered.run.can_run(&job) => {}
                Action::Add(job) if fetches => {
                    peer.add(job.clone());
                    (0..6).for_each(|_| peer.step());
                    tiered.add_fetching(job, &mut peer);
                }
                Action::Add(job) => drop(tiered.run.add(job)),
                Action::Steps(count) => (0..count).for_each(|_| tiered.step()),
                Action::Cancel(_) if tiered.run.jobs.is_empty() => {}
                Action::Cancel(index) => {
                    let id = index.index(tiered.run.jobs.len()) as u64;
                    tiered.run.engine.cancel(|job| job.id == id);
                    cancelled.entry(id).or_insert(tiered.run.tokens(id));
                }
            }
        }
        tiered.finish();
        for id in 0..tiered.run.jobs.len() as u64 {
            match cancelled.get(&id) {
                Some(&tokens) => prop_assert_eq!(tiered.run.tokens(id), tokens),
                None => tiered.run.check(id),
            }
        }
    }
}
