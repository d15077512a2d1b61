//! Builds the client for a bucket, from the variables that its cloud sets.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, CredentialProvider, ObjectStore, RetryConfig};

use super::failure::Failure;
use super::url::{BucketUrl, Provider};

/// Half of the library's default, so that a wrong endpoint is reported within seconds.
const MAX_RETRIES: usize = 5;

pub(super) async fn connect(url: &BucketUrl) -> Result<Arc<dyn ObjectStore>, Failure> {
    let retry = RetryConfig { max_retries: MAX_RETRIES, ..RetryConfig::default() };
    match url.provider {
        Provider::S3 => connect_to_s3(&url.bucket, retry).await,
        Provider::Google => connect_to_google(&url.bucket, retry).await,
        Provider::Azure => connect_to_azure(&url.bucket, retry).await,
    }
}

async fn connect_to_s3(bucket: &str, retry: RetryConfig) -> Result<Arc<dyn ObjectStore>, Failure> {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    let endpoint = builder
        .get_config_value(&AmazonS3ConfigKey::S3Endpoint)
        .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint));
    if is_plain_http(endpoint) {
        builder = builder.with_allow_http(true);
    }
    let is_anonymous = is_true(builder.get_config_value(&AmazonS3ConfigKey::SkipSignature));
    let store = builder.build().map_err(Failure::Settings)?;
    if !is_anonymous {
        require_credentials(store.credentials().as_ref()).await?;
    }
    Ok(Arc::new(store))
}

async fn connect_to_google(bucket: &str, retry: RetryConfig) -> Result<Arc<dyn ObjectStore>, Failure> {
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket).with_retry(retry);
    if is_plain_http(builder.get_config_value(&GoogleConfigKey::BaseUrl)) {
        builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
    }
    let is_anonymous = is_true(builder.get_config_value(&GoogleConfigKey::SkipSignature));
    let store = builder.build().map_err(Failure::Settings)?;
    if !is_anonymous {
        require_credentials(store.credentials().as_ref()).await?;
    }
    Ok(Arc::new(store))
}

async fn connect_to_azure(container: &str, retry: RetryConfig) -> Result<Arc<dyn ObjectStore>, Failure> {
    let mut builder = MicrosoftAzureBuilder::from_env().with_container_name(container).with_retry(retry);
    if is_plain_http(builder.get_config_value(&AzureConfigKey::Endpoint)) {
        builder = builder.with_allow_http(true);
    }
    let is_anonymous = is_true(builder.get_config_value(&AzureConfigKey::SkipSignature));
    let store = builder.build().map_err(Failure::Settings)?;
    if !is_anonymous {
        require_credentials(store.credentials().as_ref()).await?;
    }
    Ok(Arc::new(store))
}

/// Gets the credentials before the first request, whose error would not tell their absence from a bucket that cannot
/// be reached. The client keeps them for that request.
async fn require_credentials<T>(provider: &dyn CredentialProvider<Credential = T>) -> Result<(), Failure> {
    provider.get_credential().await.map(drop).map_err(Failure::NoCredentials)
}

/// An operator who gives an `http://` endpoint need not also allow plain HTTP.
fn is_plain_http(endpoint: Option<String>) -> bool {
    endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"))
}

/// Reads a flag as `object_store` does.
fn is_true(flag: Option<String>) -> bool {
    flag.is_some_and(|flag| ["1", "true", "on", "yes", "y"].contains(&flag.to_ascii_lowercase().as_str()))
}
