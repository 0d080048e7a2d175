//! The store through its API. The ignored tests need SeaweedFS (`AENV_WEED`) or root.

mod blobs;
mod cloud_mocks;
mod collection;
mod faults;
mod folder;
mod formats;
mod peers;
mod records;
mod reflink;
mod support;
mod weed;

/// Runs each of these on a folder, on S3, and on mocks of the other clouds.
macro_rules! on_each {
    ($($module:ident::$test:ident,)*) => {
        mod in_a_folder {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                crate::$module::$test(&crate::support::Place::folder()).await;
            })*
        }

        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn on_mocks_of_google_and_azure() {
            for cloud in [cloud_mocks::Cloud::Google, cloud_mocks::Cloud::Azure] {
                $(eprintln!(stringify!($test));
                $module::$test(&cloud.place().await).await;)*
            }
        }

        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs SeaweedFS, named by AENV_WEED"]
        async fn on_seaweedfs() {
            let server = weed::Server::start().await;
            $(eprintln!(stringify!($test));
            $module::$test(&server.place()).await;)*
            weed::refusals_are_transient(&server).await;
        }
    };
}

on_each! {
    blobs::any_size_reads_back,
    blobs::shifted_data_is_stored_once,
    blobs::an_interrupted_upload_sends_only_the_rest,
    blobs::blobs_that_go_together_share_a_pin_and_the_listings,
    blobs::nearby_frames_share_a_request,
    blobs::damage_is_named_and_permanent,
    peers::the_store_sends_a_frame_once_and_a_lie_costs_only_time,
    records::any_key_survives,
    records::one_creator_wins,
    collection::only_garbage_goes,
    collection::pins_are_cheap_and_outlive_their_run,
    collection::unused_cache_entries_expire,
    collection::anything_unreadable_stops_it,
    collection::uploads_survive_restless_collectors,
}
