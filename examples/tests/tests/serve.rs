//! The `serve` example, with real clients on loopback.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use edges::{filter, picture};
use image::{GrayImage, ImageFormat, Luma};
use serve::{Options, routes, runtime};
use tokio::net::TcpListener;
use ureq::SendBody;
use wakeline::{Device, block_on};

struct Server {
    address: SocketAddr,
    client: ureq::Agent,
    _runtime: tokio::runtime::Runtime,
}

impl Server {
    fn start(device: &Device, args: &[&str]) -> Self {
        let limits = Options::parse_from(["serve"].iter().chain(args)).limits;
        let runtime = runtime().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = listener.local_addr().unwrap();
        let routes = runtime.block_on(routes(device, limits)).unwrap();
        runtime.spawn(axum::serve(listener, routes).into_future());
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let client = config.timeout_global(Some(Duration::from_secs(60))).build().into();
        Self { address, client, _runtime: runtime }
    }

    fn post(&self, body: impl ureq::AsSendBody) -> (u16, Vec<u8>) {
        let request = self.client.post(format!("http://{}/edges", self.address));
        let mut response =
            request.content_type("application/x-www-form-urlencoded").send(body).unwrap();
        let expected = if response.status() == 200 { "image/png" } else { "text/plain" };
        assert_eq!(response.body().mime_type(), Some(expected));
        assert_eq!(response.headers().contains_key("retry-after"), response.status() == 503);
        (response.status().into(), response.body_mut().read_to_vec().unwrap())
    }

    #[track_caller]
    fn refuses(&self, body: impl ureq::AsSendBody, status: u16, reason: &str) {
        let (given, text) = self.post(body);
        let text = String::from_utf8_lossy(&text);
        assert!(given == status && text.contains(reason), "{given}: {text}");
    }

    fn stat(&self, name: &str) -> u64 {
        let mut response =
            self.client.get(format!("http://{}/stats", self.address)).call().unwrap();
        let stats: serde_json::Value =
            serde_json::from_reader(response.body_mut().as_reader()).unwrap();
        stats[name].as_u64().unwrap()
    }

    #[track_caller]
    fn await_stat(&self, name: &str, holds: impl Fn(u64) -> bool) {
        let start = Instant::now();
        while !holds(self.stat(name)) {
            assert!(start.elapsed().as_secs() < 60, "{name} stays at {}", self.stat(name));
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// A client that states a length, and sends only `sent`.
    fn begin(&self, length: usize, sent: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).unwrap();
        let head =
            format!("POST /edges HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n");
        socket.write_all(&[head.as_bytes(), sent].concat()).unwrap();
        socket
    }
}

fn status_line(socket: TcpStream) -> String {
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

fn noise(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let pixel = |x: u32, y: u32| Luma([((x * 31 + y * 57 + width).wrapping_pow(3) / 7) as u8]);
    let mut file = Cursor::new(Vec::new());
    GrayImage::from_fn(width, height, pixel).write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// What the `edges` example writes for this file, on the CPU.
fn expected(file: &[u8]) -> (u16, Vec<u8>) {
    let image = picture::decode(picture::open(file).unwrap()).unwrap();
    let device = cpu();
    let (filter, stream) = (block_on(filter::Filter::build(&device)), device.stream());
    let edges = block_on(filter.unwrap().apply(&stream.unwrap(), &image)).unwrap();
    (200, picture::png(&edges).unwrap())
}

#[test]
fn each_of_many_clients_gets_its_own_image_on_every_device() {
    let format = |n| if n % 3 == 0 { ImageFormat::Jpeg } else { ImageFormat::Png };
    let files = Vec::from_iter((0..12).map(|n| noise(1 + 13 * n, 40 - 3 * n, format(n))));
    let answers = Vec::from_iter(files.iter().map(|file| expected(file)));
    for info in wakeline::devices() {
        let server = &Server::start(&Device::open(info.to_string()).unwrap(), &[]);
        thread::scope(|scope| {
            for (file, answer) in files.iter().zip(&answers) {
                scope.spawn(move || (0..4).for_each(|_| assert!(server.post(file) == *answer)));
            }
        });
        assert!(server.stat("waits") >= 48, "{info}");
    }
}

#[test]
fn a_bad_image_gets_400_and_harms_no_other() {
    let (server, good) = (Server::start(&cpu(), &[]), noise(50, 50, ImageFormat::Png));
    for bad in [&[][..], b"<b>hello</b>", &good[..20], &good[..200], b"GIF89a\x01\0\x01\0"] {
        server.refuses(bad, 400, "PNG or JPEG");
    }
    let jpeg = noise(200, 200, ImageFormat::Jpeg);
    server.refuses(&jpeg[..jpeg.len() / 2], 400, "cut short");
    assert!(server.post(&good) == expected(&good));
}

#[test]
fn too_many_bytes_get_413_however_they_are_sent() {
    let file = noise(30, 30, ImageFormat::Png);
    let server = Server::start(&cpu(), &["--max-bytes", &file.len().to_string()]);
    assert!(server.post(SendBody::from_reader(&mut &file[..])) == expected(&file));
    // The second is more than the sockets hold, and this client reads only after it has sent.
    for long in [[&file[..], &[0]].concat(), vec![0; 16 << 20]] {
        server.refuses(&long, 413, "bytes");
        server.refuses(SendBody::from_reader(&mut &long[..]), 413, "bytes");
    }
    assert!(status_line(server.begin(1 << 30, b"")).contains("413"));
}

#[test]
fn too_many_pixels_get_413_from_the_header_alone() {
    let server = Server::start(&cpu(), &["--max-pixels=900"]);
    assert_eq!(server.post(&noise(30, 30, ImageFormat::Png)).0, 200);
    server.refuses(&noise(17, 53, ImageFormat::Png)[..100], 413, "17×53");
    server.refuses(&noise(17, 53, ImageFormat::Jpeg), 413, "at most 900 pixels");
}

#[test]
fn overload_gets_503_until_a_slow_client_goes() {
    let (server, file) =
        (Server::start(&cpu(), &["--max-requests=2"]), noise(9, 9, ImageFormat::Png));
    let [first, mut second] = [(); 2].map(|()| server.begin(file.len(), &file[..10]));
    server.await_stat("requests_in_progress", |count| count == 2);
    server.refuses(&file, 503, "2 requests");
    drop(first);
    server.await_stat("requests_in_progress", |count| count == 1);
    assert!(server.post(&file) == expected(&file));
    second.write_all(&file[10..]).unwrap();
    assert!(status_line(second).contains("200"));
}

#[test]
fn a_body_that_never_comes_gets_408() {
    let server = Server::start(&cpu(), &["--max-upload-seconds=0"]);
    assert!(status_line(server.begin(100, b"")).contains("408"));
    assert_eq!(server.stat("requests_in_progress"), 0);
}

#[test]
fn clients_that_hang_up_on_a_busy_device_leak_nothing() {
    // Until its runner runs, the device does no work.
    let (device, runner) = Device::builder("cpu").open_manual().unwrap();
    let (server, file) =
        (Server::start(&device, &["--max-requests=8"]), noise(64, 64, ImageFormat::Png));
    let clients = [(); 8].map(|()| server.begin(file.len(), &file));
    server.await_stat("requests_in_progress", |count| count == 8);
    server.await_stat("bytes_in_use", |bytes| bytes > 0);
    drop(clients);
    assert!(server.stat("requests_in_progress") > 0, "work on the device still counts");
    thread::spawn(|| runner.run());
    server.await_stat("requests_in_progress", |count| count == 0);
    server.await_stat("bytes_in_use", |bytes| bytes == 0);
    assert!(server.post(&file) == expected(&file));
}
