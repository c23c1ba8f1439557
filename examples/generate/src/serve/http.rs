//! Connections and routes. When a client hangs up, hyper drops its handler or its response's body, and
//! with it the request's [`Job`].

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::{BodyExt, Either};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::engine::{Engine, Job};
use super::openai::{self, Answer, Ask, Piece, Refusal, brief};

/// The most bytes in a request's body.
const MOST_BYTES: usize = 256 << 10;
/// How long a client may take over a request's head, and over its body.
const PATIENCE: Duration = Duration::from_secs(30);

type Response = hyper::Response<Either<String, Events>>;

pub async fn serve(listener: TcpListener, engine: &'static Engine) -> ! {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // The process may be out of file descriptors until some connections end.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let service = service_fn(move |request| async move {
            Ok::<_, Infallible>(route(engine, request).await.unwrap_or_else(refuse))
        });
        tokio::spawn(builder.serve_connection(TokioIo::new(socket), service));
    }
}

async fn route(engine: &'static Engine, request: Request<Incoming>) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let (method, path, body) = (head.method.as_str(), head.uri.path(), read(body).await?);
    let allowed = match (method, path) {
        ("POST", "/v1/completions") => {
            return complete(engine, Ask::parse(&body, &engine.name)?).await;
        }
        ("GET", "/v1/models") => return Ok(json(&openai::models(&engine.name))),
        ("GET", "/stats") => return Ok(json(&engine.stats())),
        (_, "/v1/completions") => "POST",
        (_, "/v1/models" | "/stats") => "GET",
        _ => {
            let routes = "POST /v1/completions, GET /v1/models and GET /stats";
            let why = format!("there is no route {}: this server has {routes}", brief(path));
            return Err(Refusal::new(404, why));
        }
    };
    let refusal = Refusal::new(405, format!("{path} takes {allowed}, not {}", brief(method)));
    Ok(with(refuse(refusal), header::ALLOW, allowed))
}

async fn read(mut body: Incoming) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::new();
    let fits = async {
        // The hint is what is left of a stated length, so such a body is refused before it has come.
        while body.size_hint().lower().saturating_add(bytes.len() as u64) <= MOST_BYTES as u64 {
            let Some(frame) = body.frame().await else { return Ok(true) };
            bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        Ok::<_, hyper::Error>(false)
    };
    match timeout(PATIENCE, fits).await {
        Ok(Ok(true)) => Ok(bytes),
        Ok(Ok(false)) => {
            // Many clients send all before they read, and would find a broken pipe in place of the answer.
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(timeout(PATIENCE, discard));
            Err(Refusal::new(413, format!("the body may have at most {MOST_BYTES} bytes")))
        }
        Ok(Err(why)) => Err(Refusal::new(400, format!("cannot read the body: {why}"))),
        Err(_) => Err(Refusal::new(408, format!("the body took over {PATIENCE:?} to arrive"))),
    }
}

async fn complete(engine: &'static Engine, ask: Ask) -> Result<Response, Refusal> {
    let answer = Answer::new(&engine.name, ask.include_usage);
    let mut job = engine.submit(ask.prompt, ask.max_tokens);
    // Even a streamed answer waits for its first piece, so that a refusal or an early fault has a status.
    let mut piece = poll_fn(|cx| job.poll_piece(cx)).await?;
    if ask.stream {
        let events = Events { first: Some(piece), job: Some(job), answer };
        let response = Response::new(Either::Right(events));
        let response = with(response, header::CACHE_CONTROL, "no-cache");
        return Ok(with(response, header::CONTENT_TYPE, "text/event-stream"));
    }
    while piece.finish.is_none() {
        let Piece { text, finish } = poll_fn(|cx| job.poll_piece(cx)).await?;
        piece = Piece { text: piece.text + &text, finish };
    }
    Ok(json(&answer.whole(&piece)))
}

/// The body of a streamed answer.
struct Events {
    first: Option<Piece>,
    /// Unset once the last piece has gone.
    job: Option<Job>,
    answer: Answer,
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { first, job, answer } = self.get_mut();
        let piece = match (first.take(), job.as_mut()) {
            (Some(first), _) => Ok(first),
            (None, Some(job)) => ready!(job.poll_piece(cx)),
            (None, None) => return Poll::Ready(None),
        };
        job.take_if(|_| !matches!(piece, Ok(Piece { finish: None, .. })));
        Poll::Ready(Some(Ok(Frame::data(answer.events(&piece).into()))))
    }
}

fn json(body: &Value) -> Response {
    with(Response::new(Either::Left(body.to_string())), header::CONTENT_TYPE, "application/json")
}

fn refuse(refusal: Refusal) -> Response {
    let mut response = json(&refusal.json());
    *response.status_mut() = refusal.status.try_into().expect("it has three digits");
    if refusal.status == 429 { with(response, header::RETRY_AFTER, "1") } else { response }
}

fn with(mut response: Response, name: header::HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, header::HeaderValue::from_static(value));
    response
}
