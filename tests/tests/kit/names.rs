//! A host name whose address changes.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;

use broker_kit::{Broker, Event, Role};
use broker_kit_tests::soon;
use libc::addrinfo;
use tokio::net::TcpListener;

use crate::support::*;

const NAME: &CStr = c"broker.test";
static ADDRESS: Mutex<&CStr> = Mutex::new(c"127.0.0.1");

/// Takes the C library's place in this program, and gives [`NAME`] its [`ADDRESS`] of the moment.
#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    name: *const c_char,
    service: *const c_char,
    hints: *const addrinfo,
    found: *mut *mut addrinfo,
) -> c_int {
    type Resolve = unsafe extern "C" fn(
        *const c_char,
        *const c_char,
        *const addrinfo,
        *mut *mut addrinfo,
    ) -> c_int;
    // SAFETY: the next symbol of this name is the C library's, and gets what its callers promise.
    unsafe {
        let resolve: Resolve =
            std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"getaddrinfo".as_ptr()));
        let is_ours = !name.is_null() && CStr::from_ptr(name) == NAME;
        let name = if is_ours { ADDRESS.lock().unwrap().as_ptr() } else { name };
        resolve(name, service, hints, found)
    }
}

#[tokio::test]
async fn each_attempt_to_connect_resolves_the_name_afresh() {
    let (proxy, url) = proxy();
    let elsewhere = TcpListener::bind(("127.0.0.2", proxy.address().port())).await.unwrap();
    let broker = Broker::connect(url.replace("127.0.0.1", NAME.to_str().unwrap())).await.unwrap();
    let mut events = broker.events();

    *ADDRESS.lock().unwrap() = c"127.0.0.2";
    proxy.cut_all();
    drop(soon(elsewhere.accept()).await.unwrap());

    *ADDRESS.lock().unwrap() = c"127.0.0.1";
    event(&mut events, |event| matches!(event, Event::Connected { role: Role::Consume, .. })).await;
}
