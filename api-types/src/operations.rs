//! The table of operations.

use http::{Method, StatusCode};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::client;
use crate::operation::{Access, Operation, RawRequest, RequestBody, Spec, define_operations, first_of};
use crate::response::{AnyMedia, Binary, Certificate, Connected, Html, OpenMetrics, Page, ResponseBody, Unparsed};
use crate::strict::{self, InvalidRequest};
use crate::types::*;

/// Hands the table to the macro of the given name.
///
/// A group names a trait of the server and a tag of the OpenAPI document. A row names the operation's struct and the
/// trait's method. It then gives the HTTP method, the path with its placeholders, who may call it, what it takes, and
/// the status and type of its response. The operations under `direct` get no generated method, because they carry
/// streams or fixed content.
#[macro_export]
macro_rules! with_operations {
    ($consumer:ident) => { $consumer! {
        control_plane {
            Sandboxes "sandboxes" {
                /// Create a sandbox. The default timeout is 300 s
                CreateSandbox create_sandbox {
                    POST "/v2/sandboxes" (), Team, idempotent: true, body: NewSandbox, => CREATED Sandbox
                }
                /// Create a sandbox. The default timeout is 15 s
                CreateSandboxV1 create_sandbox_v1 {
                    POST "/sandboxes" (), Team, idempotent: true, body: NewSandbox, => CREATED Sandbox
                }
                /// List sandboxes
                ListSandboxes list_sandboxes {
                    GET "/v2/sandboxes" (), Team, query: SandboxQuery, => OK Page<ListedSandbox>
                }
                /// List all running sandboxes
                ListSandboxesV1 list_sandboxes_v1 {
                    GET "/sandboxes" (), Team, query: SandboxFilter, => OK Vec<ListedSandbox>
                }
                /// Describe a sandbox
                GetSandbox get_sandbox { GET "/sandboxes/{id}" (id), Team, => OK SandboxDetail }
                /// End a sandbox, running or paused
                KillSandbox kill_sandbox { DELETE "/sandboxes/{id}" (id), Team, => NO_CONTENT () }
                /// Resume a sandbox if it is paused, and extend its timeout
                ConnectSandbox connect_sandbox {
                    POST "/v2/sandboxes/{id}/connect" (id), Team, body: ResumeOptions, => OK Connected
                }
                /// Connect, with a timeout that must be given
                ConnectSandboxV1 connect_sandbox_v1 {
                    POST "/sandboxes/{id}/connect" (id), Team, body: ResumeOptionsV1, => OK Connected
                }
                /// Set the timeout, counted from now
                SetTimeout set_timeout { POST "/sandboxes/{id}/timeout" (id), Team, body: NewTimeout, => NO_CONTENT () }
                /// Extend the timeout, and never shorten it
                RefreshSandbox refresh_sandbox {
                    POST "/sandboxes/{id}/refreshes" (id), Team, body: RefreshOptions, => NO_CONTENT ()
                }
                /// Replace all of a sandbox's egress policy
                SetNetwork set_network { PUT "/sandboxes/{id}/network" (id), Team, body: Network, => NO_CONTENT () }
            }
            Pauses "states" {
                /// Pause a sandbox
                PauseSandbox pause_sandbox {
                    POST "/sandboxes/{id}/pause" (id), Team, body: PauseOptions, => NO_CONTENT ()
                }
                /// Resume a paused sandbox. Without a timeout it has the time that it had left, and at least 300 s
                ResumeSandbox resume_sandbox {
                    POST "/sandboxes/{id}/resume" (id), Team, body: ResumeOptions, => CREATED Sandbox
                }
                /// Set how much longer a session lasts
                RenewSession renew_session {
                    PUT "/sandboxes/{id}/sessions/{session}" (id, session), Team, body: NewTimeout, => NO_CONTENT ()
                }
                /// Close a session, and pause the sandbox if that was its last
                CloseSession close_session {
                    DELETE "/sandboxes/{id}/sessions/{session}" (id, session), Team, => NO_CONTENT ()
                }
                /// Set how long a sandbox is kept once paused
                SetPausedRetention set_paused_retention {
                    PUT "/sandboxes/{id}/paused-retention" (id), Team, body: NewRetention, => NO_CONTENT ()
                }
                /// Give a running sandbox's memory back to the host now
                Reclaim reclaim { POST "/sandboxes/{id}/reclaim" (id), Team, => NO_CONTENT () }
            }
            Snapshots "states" {
                /// Start copies of a running sandbox. The default timeout is 15 s
                ForkSandbox fork_sandbox {
                    POST "/sandboxes/{id}/fork" (id), Team, idempotent: true, body: ForkOptions,
                    => CREATED Vec<ForkOutcome>
                }
                /// Take a snapshot
                CreateSnapshot create_snapshot {
                    POST "/sandboxes/{id}/snapshots" (id), Team, idempotent: true, body: NewSnapshot,
                    => CREATED Snapshot
                }
                /// Put a sandbox in the state of a snapshot
                RollBack roll_back { POST "/sandboxes/{id}/rollback" (id), Team, body: RollbackOptions, => OK Sandbox }
                /// Bring a lost sandbox back from its newest snapshot or pause in the store
                ///
                /// Only a gateway does this. A node answers 501.
                RecoverSandbox recover_sandbox {
                    POST "/sandboxes/{id}/recover" (id), Team, body: RecoverOptions, => OK Connected
                }
                /// List snapshots, newest first
                ListSnapshots list_snapshots { GET "/snapshots" (), Team, query: SnapshotQuery, => OK Page<Snapshot> }
                /// Describe a snapshot
                GetSnapshot get_snapshot { GET "/snapshots/{id}" (id), Team, => OK Snapshot }
                /// List templates, snapshots, forks and sandboxes, each after its parent
                GetLineage get_lineage { GET "/lineage" (), Team, query: LineageQuery, => OK Vec<LineageEntry> }
            }
            Templates "templates" {
                /// List templates
                ListTemplates list_templates { GET "/v2/templates" (), Team, query: Paging, => OK Page<Template> }
                /// List all templates
                ListTemplatesV1 list_templates_v1 { GET "/templates" (), Team, => OK Vec<Template> }
                /// Describe a template
                GetTemplate get_template { GET "/v2/templates/{id}" (id), Team, => OK TemplateDetail }
                /// Describe a template
                GetTemplateV1 get_template_v1 { GET "/templates/{id}" (id), Team, => OK TemplateDetail }
                /// Delete a template, one name:tag or a snapshot
                DeleteTemplate delete_template { DELETE "/templates/{id}" (id), Team, => NO_CONTENT () }
                /// Find a ready template or a snapshot by name
                FindTemplate find_template { GET "/templates/aliases/{name}" (name), Team, => OK FoundTemplate }
                /// Tag a build
                AssignTags assign_tags { POST "/templates/tags" (), Team, body: NewTags, => CREATED AssignedTags }
                /// Remove tags
                RemoveTags remove_tags { DELETE "/templates/tags" (), Team, body: TagRemoval, => NO_CONTENT () }
                /// List a template's tags
                ListTags list_tags { GET "/templates/{id}/tags" (id), Team, => OK Vec<Tag> }
                /// Push a template's or snapshot's disk to a registry
                PushTemplate push_template { POST "/templates/{id}/push" (id), Team, body: PushOptions, => OK Pushed }
                /// Make a template, a snapshot or docker://IMAGE ready to start, and fetch all of it into the cache
                WarmTemplate warm_template { POST "/templates/{id}/warm" (id), Team, body: WarmOptions, => OK Warmed }
            }
            Builds "builds" {
                /// Reserve a build
                RequestBuild request_build { POST "/v3/templates" (), Team, body: NewBuild, => ACCEPTED ReservedBuild }
                /// Get a link for the files of a COPY step, valid for an hour
                GetUploadLink get_upload_link {
                    GET "/templates/{id}/files/{hash}" (id, hash), Team, => CREATED UploadLink
                }
                /// Start a build
                StartBuild start_build {
                    POST "/v2/templates/{id}/builds/{build}" (id, build), Team, body: Recipe, => ACCEPTED ()
                }
                /// Get a build's status and log
                GetBuildStatus get_build_status {
                    GET "/templates/{id}/builds/{build}/status" (id, build), Team, query: BuildLogQuery,
                    => OK BuildStatus
                }
                /// List a template's builds, newest first
                ListBuilds list_builds { GET "/templates/{id}/builds" (id), Team, query: BuildQuery, => OK Page<Build> }
            }
            Monitoring "monitoring" {
                /// Get samples of a sandbox's use of CPU, memory and disk
                GetMetrics get_metrics {
                    GET "/sandboxes/{id}/metrics" (id), Team, query: MetricsQuery, => OK Vec<Metric>
                }
                /// Get the newest sample of several sandboxes
                GetNewestMetrics get_newest_metrics {
                    GET "/sandboxes/metrics" (), Team, query: NewestMetricsQuery, => OK NewestMetrics
                }
                /// List the sandboxes that ended by a fault, newest first
                ListFailedSandboxes list_failed_sandboxes {
                    GET "/sandboxes/failed" (), Team, query: FailedSandboxQuery, => OK Page<FailedSandbox>
                }
                /// Get a sandbox's log
                GetLogs get_logs { GET "/v2/sandboxes/{id}/logs" (id), Team, query: LogQuery, => OK Logs }
                /// Get a sandbox's log, also as lines of JSON
                GetLogsV1 get_logs_v1 { GET "/sandboxes/{id}/logs" (id), Team, query: LogQueryV1, => OK LogsV1 }
            }
            Secrets "secrets" {
                /// Create a secret
                CreateSecret create_secret { POST "/secrets" (), Team, body: NewSecret, => CREATED Secret }
                /// List secrets, newest first
                ListSecrets list_secrets { GET "/secrets" (), Team, query: Paging, => OK Page<Secret> }
                /// Describe a secret, by id or name
                GetSecret get_secret { GET "/secrets/{id}" (id), Team, query: SecretQuery, => OK Secret }
                /// Give a secret a new value
                UpdateSecret update_secret { POST "/secrets/{id}" (id), Team, body: SecretUpdate, => OK Secret }
                /// Delete a secret
                DeleteSecret delete_secret { DELETE "/secrets/{id}" (id), Team, => NO_CONTENT () }
            }
            Volumes "volumes" {
                /// Create a volume
                CreateVolume create_volume { POST "/volumes" (), Team, body: NewVolume, => CREATED Volume }
                /// List all volumes, by name
                ListVolumes list_volumes { GET "/volumes" (), Team, => OK Vec<ListedVolume> }
                /// Describe a volume, with its token
                GetVolume get_volume { GET "/volumes/{id}" (id), Team, => OK Volume }
                /// Delete a volume that no sandbox mounts
                DeleteVolume delete_volume { DELETE "/volumes/{id}" (id), Team, => NO_CONTENT () }
            }
            VolumeContent "volume content" {
                /// List a directory
                ListVolumeDirectory list_volume_directory {
                    GET "/volumecontent/{id}/dir" (id), VolumeToken, query: DirectoryQuery, => OK Vec<VolumeEntry>
                }
                /// Make a directory
                MakeVolumeDirectory make_volume_directory {
                    POST "/volumecontent/{id}/dir" (id), VolumeToken, query: NewPathQuery, => CREATED VolumeEntry
                }
                /// Describe a path
                GetVolumePath get_volume_path {
                    GET "/volumecontent/{id}/path" (id), VolumeToken, query: PathQuery, => OK VolumeEntry
                }
                /// Change a path's owner or mode
                UpdateVolumePath update_volume_path {
                    PATCH "/volumecontent/{id}/path" (id), VolumeToken, query: PathQuery, body: PathUpdate,
                    => OK VolumeEntry
                }
                /// Remove a path, with all that is below it
                RemoveVolumePath remove_volume_path {
                    DELETE "/volumecontent/{id}/path" (id), VolumeToken, query: PathQuery, => NO_CONTENT ()
                }
            }
            Nodes "node" {
                /// Describe the node
                GetNode get_node { GET "/node" (), Team, query: NodeChoice, => OK Node }
                /// Get what each running sandbox takes of the host
                GetNodeLoad get_node_load { GET "/node/load" (), Team, query: NodeChoice, => OK NodeLoad }
                /// Get the size of the sandbox that a create would make
                GetSize get_size { POST "/node/size" (), Team, body: NewSandbox, => OK SandboxSize }
                /// List the nodes of a cluster
                ///
                /// Only a gateway does this. A node answers 404.
                ListNodes list_nodes { GET "/nodes" (), Operator, => OK Vec<ClusterNode> }
                /// Pause every sandbox, and refuse starts
                DrainNode drain_node {
                    POST "/node/drain" (), Operator, query: NodeChoice, body: DrainOptions, => OK Drained
                }
                /// Let sandboxes start again
                ReopenNode reopen_node { DELETE "/node/drain" (), Operator, query: NodeChoice, => NO_CONTENT () }
                /// Check the catalog, the layers and the store
                CheckNode check_node {
                    POST "/node/fsck" (), Operator, query: NodeChoice, body: CheckOptions, => OK CheckReport
                }
                /// Delete from the store what nothing uses
                CollectGarbage collect_garbage { POST "/store/gc" (), Operator, body: CollectOptions, => OK Collected }
                /// Check that sandboxes can start; if not, 503 says why
                CheckReadiness check_readiness { GET "/ready" (), Anyone, => NO_CONTENT () }
                /// Get metrics for Prometheus
                ///
                /// It needs the operator's key, which may also be sent as a bearer token.
                GetNodeMetrics get_node_metrics { GET "/metrics" (), Operator, => OK OpenMetrics }
                /// Get the certificate of the node's generated CA
                GetAuthority get_authority { GET "/ca.pem" (), Anyone, => OK Certificate }
            }
        }
        direct {
            Transfers "builds" {
                /// Upload a tar to such a link
                UploadFiles upload_files {
                    PUT "/uploads/{token}" (token), Anyone, query: NodeChoice, stream: true, => OK ()
                }
            }
            Transfers "volume content" {
                /// Read a file
                ReadVolumeFile read_volume_file {
                    GET "/volumecontent/{id}/file" (id), VolumeToken, query: PathQuery, => OK Unparsed<Binary>
                }
                /// Write a file
                WriteVolumeFile write_volume_file {
                    PUT "/volumecontent/{id}/file" (id), VolumeToken, query: NewPathQuery, stream: true,
                    => CREATED VolumeEntry
                }
            }
            FixedContent "node" {
                /// Check that the server answers
                CheckHealth check_health { GET "/health" (), Anyone, => NO_CONTENT () }
                /// Get this document
                GetOpenApi get_open_api { GET "/openapi.json" (), Anyone, => OK JsonObject }
                /// Get the web console, which asks for a key
                GetConsole get_console { GET "/console" (), Anyone, => OK Unparsed<Html> }
                /// Get a file of the web console
                GetConsoleFile get_console_file { GET "/console/{file}" (file), Anyone, => OK Unparsed<AnyMedia> }
            }
        }
    } };
}

type JsonObject = serde_json::Map<String, serde_json::Value>;

with_operations!(define_operations);
