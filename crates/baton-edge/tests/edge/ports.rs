use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use axum::routing::get;
use baton_edge::{Listener, ServerTls, TlsFiles, latency_histogram, metrics_route};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::listener;
use crate::pki::Authority;

fn serve(listener: Listener) -> SocketAddr {
    let address = listener.address();
    let mut registry = Registry::default();
    let seconds = latency_histogram();
    seconds.observe(0.3);
    registry.register("wait_seconds", "Waits", seconds);
    let routes = metrics_route(registry).route("/private", get(async || "private"));
    tokio::spawn(listener.serve_http(routes, std::future::pending()));
    address
}

async fn fetch(url: &str, ca: &Path) -> reqwest::Result<String> {
    let root = reqwest::Certificate::from_pem(&std::fs::read(ca).unwrap())?;
    let client =
        reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).add_root_certificate(root);
    client.build()?.get(url).send().await?.text().await
}

#[tokio::test]
async fn a_taken_port_is_one_sentence() {
    let first = listener();
    let taken = first.address();
    assert_eq!(
        Listener::bind("--http-listen", taken).err().unwrap().0,
        format!(
            "cannot listen on {taken}: the port is already in use; choose another address with --http-listen"
        )
    );
}

async fn get_path(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(address).await?;
    let mut response = String::new();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    socket.read_to_string(&mut response).await?;
    Ok(response)
}

#[tokio::test]
async fn a_full_port_serves_only_the_open_paths_however_many_idle_connections_come() {
    let files = Authority::new();
    let (cert, key) = files.issue("127.0.0.1");
    let tls = ServerTls::load(TlsFiles::router(Some(&cert), Some(&key), None)).unwrap();
    for (tls, refusal) in [(None, "has all the connections that it takes"), (tls, "needs TLS")] {
        let address = serve(listener().with_limit(1).with_tls(tls));
        let mut idle = Vec::new();
        for _ in 0..100 {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert_eq!(idle[1].read(&mut [0]).await.unwrap(), 0, "the oldest beyond the limit is closed");
        assert!(get_path(address, "/metrics").await.unwrap().contains("wait_seconds"));
        assert!(get_path(address, "/private").await.unwrap().contains(refusal));
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_beyond_the_limit_is_closed_long_before_an_idle_one() {
    let address = serve(listener().with_limit(1));
    let first = TcpStream::connect(address).await.unwrap();
    let mut second = TcpStream::connect(address).await.unwrap();
    tokio::time::sleep(Duration::from_secs(10)).await;
    tokio::time::resume();
    assert_eq!(
        tokio::time::timeout(Duration::from_secs(60), second.read(&mut [0])).await.unwrap().unwrap(),
        0
    );
    assert_eq!(first.try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_is_closed() {
    let mut idle = TcpStream::connect(serve(listener())).await.unwrap();
    idle.read_to_end(&mut Vec::new()).await.unwrap();
}

#[tokio::test]
async fn with_tls_plain_http_gets_only_the_open_paths_and_a_renewed_certificate_is_served() {
    let (old, new) = (Authority::new(), Authority::new());
    let (cert, key) = old.issue("127.0.0.1");
    let as_windows_saves_it = std::fs::read_to_string(&cert).unwrap().replace('\n', "\r\n");
    std::fs::write(&cert, format!("\u{feff}{as_windows_saves_it}\r\n")).unwrap();
    let address =
        serve(listener().with_tls(ServerTls::load(TlsFiles::router(Some(&cert), Some(&key), None)).unwrap()));
    let _silent = TcpStream::connect(address).await.unwrap();

    let private = format!("https://{address}/private");
    assert_eq!(fetch(&private, &old.ca()).await.unwrap(), "private");
    assert!(fetch(&format!("http://{address}/private"), &old.ca()).await.unwrap().contains("needs TLS"));
    let metrics = fetch(&format!("http://{address}/metrics"), &old.ca()).await.unwrap();
    assert!(metrics.contains("wait_seconds_bucket{le=\"0.5\"} 1"), "{metrics}");

    fetch(&private, &new.ca()).await.unwrap_err();
    let renewed = new.issue("127.0.0.1");
    std::fs::copy(renewed.0, cert).unwrap();
    std::fs::copy(renewed.1, key).unwrap();
    let renewal = async {
        while fetch(&private, &new.ca()).await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), renewal).await.unwrap();
}
