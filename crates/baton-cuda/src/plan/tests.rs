use std::collections::BTreeSet;

use baton_fixtures::{HYBRIDS, IMAGE_MODELS, TINY_MODELS, open_fixture, random_checkpoint};
use baton_model::program::AdapterSlots;

use super::*;

#[test]
fn a_layer_of_each_family_is_nine_launches_on_one_rank() {
    for model in TINY_MODELS {
        let checkpoint = open_fixture(model).unwrap();
        let program = checkpoint.program();
        let plan = Plan::new(program, Fusion::On);
        // The embedding, the last norm and the head are the other three.
        assert_eq!(plan.launches.len(), 9 * program.layers() + 3, "{model}: {:#?}", plan.launches);
    }
}

#[test]
fn adapters_add_two_launches_to_each_product_and_none_to_a_step_without_them() {
    for model in TINY_MODELS {
        let checkpoint = open_fixture(model).unwrap();
        let plain = Plan::new(checkpoint.program(), Fusion::On);
        let with_slots = checkpoint.with_adapter_slots(AdapterSlots { count: 2, bytes: 1 << 20 });
        let plans = Plans::new(with_slots.program(), Fusion::On);
        let [without, with] = [Adapters::Without, Adapters::With].map(|adapters| plans.for_step(adapters));
        assert_eq!(format!("{:?}", without.launches), format!("{:?}", plain.launches), "{model}");
        assert_eq!(
            with.launches.len(),
            plain.launches.len() + 2 * 4 * checkpoint.program().layers(),
            "{model}"
        );
    }
}

#[test]
fn without_fusion_no_launch_does_two_operations() {
    for model in TINY_MODELS {
        for launch in Plan::new(open_fixture(model).unwrap().program(), Fusion::Off).launches {
            let is_fused = match &launch {
                Launch::Rotate(_) => true,
                Launch::AddNorm(norm) => norm.update.is_some() || matches!(norm.output, Output::Wanted(_)),
                _ => false,
            };
            assert!(!is_fused, "{model}: {launch:?}");
        }
    }
}

#[test]
fn the_three_convolutions_of_a_layer_share_a_launch_unless_fusion_is_off() {
    for model in HYBRIDS {
        let checkpoint = open_fixture(model).unwrap();
        for (fusion, expected) in [(Fusion::On, 3), (Fusion::Off, 1)] {
            let launches = Plan::new(checkpoint.program(), fusion).launches;
            let size =
                |launch: &Launch| if let Launch::Convolve(convs) = launch { Some(convs.len()) } else { None };
            let sizes: BTreeSet<usize> = launches.iter().filter_map(size).collect();
            assert_eq!(sizes, [expected].into(), "{model}");
        }
    }
}

#[test]
fn a_language_model_takes_features_in_place_and_so_launches_nothing_for_them_in_a_step_of_text() {
    for model in IMAGE_MODELS {
        for ranks in [1, 2] {
            let shards = open_fixture(model).unwrap().program().shards(ranks).unwrap();
            let in_place = |launch: &Launch| {
                if let Launch::Feed(feed) = launch { Some(feed.is_in_place()) } else { None }
            };
            let found: BTreeSet<bool> =
                Plan::new(&shards[0], Fusion::On).launches.iter().filter_map(in_place).collect();
            assert_eq!(found, [true].into(), "{model} on {ranks}");
        }
    }
}

const HIDDEN: usize = 256;

/// The plan of the first of `ranks`, for a model with Llama 3's proportions.
fn plan_of(layers: usize, ranks: usize) -> Plan {
    let sizes = [
        ("num_hidden_layers", layers.into()),
        ("hidden_size", HIDDEN.into()),
        ("intermediate_size", (7 * HIDDEN / 2).into()),
    ];
    Plan::new(&random_checkpoint(&sizes).unwrap().program().shards(ranks).unwrap()[0], Fusion::On)
}

#[test]
fn a_layer_gathers_17_bytes_for_each_hidden_value_in_four_collectives() {
    for ranks in [2, 4] {
        let plan = plan_of(1, ranks);
        let bytes: Vec<usize> = plan.all_gathers().map(|gather| ranks * gather.row_bytes).collect();
        // The embedding, then the inputs and the outputs of the two projections.
        assert_eq!(bytes, [2 * ranks, 2, 4, 7, 4].map(|bytes| bytes * HIDDEN));
        // Only the two matmuls' inputs need a launch that joins their slices.
        assert_eq!(plan_of(2, ranks).launches.len() - plan.launches.len(), 9 + 4 + 2);
    }
}

#[test]
fn the_workspace_does_not_grow_with_the_layers() {
    // The residual, and the gate, the up and their product in bf16, must all be there at once.
    let least = (4 + 28 + 7) * HIDDEN;
    for layers in [1, 2, 40] {
        let bytes = plan_of(layers, 1).token_bytes;
        assert!((least..least * 3 / 2).contains(&bytes), "{layers} layers take {bytes}");
    }
}
