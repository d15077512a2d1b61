//! Orders documents by a cross-encoder's score for each of them and a query.

use std::mem::take;
use std::sync::Arc;

use baton_core::{Error, Result, Task};
use baton_proto::v1;
use baton_text::Pair;

use super::inputs::{Batch, Outputs, input_options, require_positive};
use super::{Api, Call, CommonFields, ModelSelector, RequestContext};
use crate::telemetry::Operation;

impl Api {
    pub(crate) async fn rerank(&self, call: &Call, request: v1::RerankRequest) -> Result<v1::RerankResponse> {
        let v1::RerankRequest { priority, ref tenant, ref request_id, .. } = request;
        let fields =
            CommonFields { operation: Operation::Rerank, priority, tenant, cache_salt: "", request_id };
        let selector = ModelSelector::new(&request.model, &request.revision);
        let context = RequestContext::begin(call, self.find(call, &selector), fields)?;
        self.try_revisions(context, &selector, request, |context, request| self.rerank_on(context, request))
            .await
    }

    async fn rerank_on(
        &self,
        context: Arc<RequestContext>,
        request: v1::RerankRequest,
    ) -> Result<v1::RerankResponse> {
        let v1::RerankRequest {
            query,
            documents,
            top_n,
            return_documents,
            truncate_tokens,
            max_tokens_per_document,
            ..
        } = request;
        if query.is_empty() {
            return Err(Error::invalid("query is empty; send the text that the documents should answer"));
        }
        if documents.is_empty() {
            return Err(Error::invalid("documents is empty; send at least one"));
        }
        require_positive("truncate_tokens", truncate_tokens)?;
        require_positive("max_tokens_per_document", max_tokens_per_document)?;
        let mut returned = if return_documents { documents.clone() } else { Vec::new() };
        let _charge =
            context.call.account.charge(query.len() + returned.iter().map(String::len).sum::<usize>());

        let truncate_tokens = truncate_tokens.or(max_tokens_per_document.and(Some(u32::MAX)));
        let document_tokens = max_tokens_per_document.map_or(usize::MAX, |tokens| tokens as usize);
        let query: Arc<str> = query.into();
        let jobs = move |context: &RequestContext, batch: Batch<String>| {
            let options = input_options(&context.model, truncate_tokens);
            let query = context.model.text.tokenizer().encode_query(&query, options)?;
            batch.jobs(|document| {
                let Pair { tokens, second_segment } = query.pair_with_start_of(&document, document_tokens)?;
                let second_segment = second_segment.unwrap_or(tokens.len() as u32);
                context.job(tokens, Vec::new(), Task::Rerank { second_segment })
            })
        };
        let batches = Batch::all_of("documents", documents, String::len)?;
        let Outputs { vectors, prompt_tokens } = self.run_inputs(&context, batches, jobs, Ok).await?;

        let result = |(index, score): (usize, Vec<f32>)| v1::RerankResult {
            index: index as u32,
            // Adding 0 turns -0 into 0, so that the two tie.
            relevance_score: score[0] + 0.0,
            document: returned.get_mut(index).map(take).unwrap_or_default(),
        };
        let mut results: Vec<_> = vectors.into_iter().enumerate().map(result).collect();
        // The sort is stable, so ties stay in order of index.
        results.sort_by(|one, other| other.relevance_score.total_cmp(&one.relevance_score));
        if top_n > 0 {
            results.truncate(top_n as usize);
        }
        Ok(v1::RerankResponse { results, prompt_tokens, revision: context.model.revision() })
    }
}
