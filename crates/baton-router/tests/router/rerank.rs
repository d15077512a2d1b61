//! Rerank, and its HTTP routes.

use baton_core::{PageHash, Priority, Task};
use baton_proto::v1::{self, RerankRequest};
use baton_router::TenantConfig;
use serde_json::{Value, json};
use tonic::Code;

use crate::metrics::check_metrics;
use crate::openai::{call, merged};
use crate::support::encoders::{expected, ids, serving};
use crate::support::model::relevance;
use crate::support::{FakeWorker, TestRouter, check_error, config, soon};

const ROUTE: &str = "POST /v1/rerank";

/// Each document has this many tokens. With the query and the special tokens, its pair has 4 more.
fn of(lengths: &[usize]) -> RerankRequest {
    let documents = lengths.iter().map(|&length| "the ".repeat(length)).collect();
    RerankRequest { query: "the".into(), documents, ..Default::default() }
}

#[tokio::test]
async fn pairs_have_the_tokens_and_the_segments_of_sentence_transformers() {
    for model in ["bert-reranker", "xlm-roberta-reranker"] {
        let (worker, router) = serving(model).await;
        for case in expected(model) {
            let [query, document] = serde_json::from_value(case["texts"].clone()).unwrap();
            let request =
                RerankRequest { query, documents: vec![document], truncate_tokens: Some(999), ..of(&[]) };
            router.client().rerank(request).await.unwrap();
            let job = worker.last_job();
            let second_segment = case["second_segment"].as_u64().unwrap_or(job.prompt.len() as u64) as u32;
            assert_eq!(
                (&Value::from(ids(&job)), job.task),
                (&case["tokens"], Task::Rerank { second_segment })
            );
        }
    }
}

#[tokio::test]
async fn results_fall_by_score_and_ties_go_by_index_within_a_tenants_quota() {
    let worker = FakeWorker::with(|state| state.serve("bert-reranker"));
    let tenants = [("small".to_owned(), TenantConfig::default().with_max_concurrent(2))].into();
    let router = TestRouter::with(changed!(config(&[&worker]), tenants)).await;
    let lengths = [0, 3, 1, 7, 2, 4, 11];
    for (top_n, order) in [(0, &[1, 3, 6, 4, 2, 0, 5][..]), (2, &[1, 3]), (99, &[1, 3, 6, 4, 2, 0, 5])] {
        let return_documents = top_n == 2;
        let priority = v1::Priority::Batch.into();
        let request =
            RerankRequest { top_n, return_documents, priority, tenant: "small".into(), ..of(&lengths) };
        let result = |&index: &usize| v1::RerankResult {
            index: index as u32,
            relevance_score: relevance(lengths[index] + 4),
            document: if return_documents { request.documents[index].clone() } else { String::new() },
        };
        let results = order.iter().map(result).collect();
        let reply = soon(router.client().rerank(request)).await.unwrap().into_inner();
        assert_eq!(reply, v1::RerankResponse { results, prompt_tokens: 56, revision: "one".into() });
    }
    let job = worker.last_job();
    assert_eq!((job.priority, job.cache_root), (Priority::Batch, PageHash::root("small", "")));
    check_metrics(&router, &[r#"requests_total{outcome="ok"} 3"#, "prompt_tokens_total 168"]).await;
}

#[tokio::test]
async fn a_wrong_request_names_its_field() {
    let (worker, router) = serving("bert-reranker").await;
    for (request, reason, words) in [
        (RerankRequest { query: String::new(), ..of(&[1]) }, "INVALID_REQUEST", "query is empty"),
        (of(&[]), "INVALID_REQUEST", "documents is empty"),
        (of(&[0; 2049]), "INVALID_REQUEST", "documents has 2049 entries; the limit is 2048"),
        (RerankRequest { truncate_tokens: Some(0), ..of(&[1]) }, "INVALID_REQUEST", "truncate_tokens is 0"),
        (
            RerankRequest { truncate_tokens: Some(2), ..of(&[1]) },
            "INVALID_REQUEST",
            "special tokens alone are 3",
        ),
        (of(&[60, 61]), "CONTEXT_TOO_LONG", "documents[1]: the query and the document have 65 tokens"),
    ] {
        check_error(
            &router.client().rerank(request).await.unwrap_err(),
            Code::InvalidArgument,
            reason,
            words,
        );
    }
    let pinned = router.client().rerank(RerankRequest { revision: "two".into(), ..of(&[1]) }).await;
    check_error(&pinned.unwrap_err(), Code::FailedPrecondition, "REVISION_NOT_FOUND", "two");
    assert!(worker.state().starts.is_empty());
}

#[tokio::test]
async fn the_routes_have_the_shape_of_coheres_and_vllms() {
    let (_worker, router) = serving("bert-reranker").await;
    let body =
        json!({ "query": "the", "documents": ["the", { "text": "the the", "id": 7 }, ""], "top_n": 2 });
    let expected = json!({
        "id": "rerank-abc",
        "model": "tiny",
        "revision": "one",
        "usage": { "prompt_tokens": 15, "total_tokens": 15 },
        "results": [
            { "index": 1, "relevance_score": 0.5, "document": { "text": "the the" } },
            { "index": 0, "relevance_score": -0.5, "document": { "text": "the" } },
        ],
    });
    for route in [ROUTE, "POST /v2/rerank", "POST /rerank"] {
        let mut reply = call(&router, route, &body).await.json(200);
        let timings = reply.as_object_mut().unwrap().remove("timings").unwrap();
        assert!(timings["queue"].is_f64(), "{timings}");
        assert_eq!(reply, expected);
    }

    let long = json!({ "query": "the", "documents": "the ".repeat(5000), "return_documents": false });
    for (fields, tokens) in [
        (json!({ "truncate_prompt_tokens": -1 }), 64),
        (json!({ "truncate_prompt_tokens": 9 }), 9),
        (json!({ "max_tokens_per_doc": 2 }), 6),
        (json!({ "max_tokens_per_doc": 4096 }), 64),
    ] {
        let reply = call(&router, ROUTE, merged(long.clone(), fields)).await.json(200);
        assert_eq!(reply["results"], json!([{ "index": 0, "relevance_score": relevance(tokens) }]));
        assert_eq!(reply["usage"]["total_tokens"], tokens);
    }
    for (fields, param) in [
        (json!({}), "documents[0]"),
        (json!({ "documents": ["a", { "title": "b" }] }), "documents[1]"),
        (json!({ "documents": null }), "documents"),
        (json!({ "max_tokens_per_doc": 0 }), "max_tokens_per_doc"),
        (json!({ "top_n": -1 }), "top_n"),
    ] {
        assert_eq!(
            call(&router, ROUTE, merged(long.clone(), fields)).await.json(400)["error"]["param"],
            param
        );
    }
}
