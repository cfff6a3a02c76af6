output "kubeconfig" {
  description = "The cluster's kubeconfig. It logs in through gke-gcloud-auth-plugin, as Terraform's own user."
  sensitive   = true

  value = yamlencode({
    apiVersion      = "v1"
    kind            = "Config"
    current-context = var.name
    contexts        = [{ name = var.name, context = { cluster = var.name, user = var.name } }]
    clusters = [{
      name = var.name
      cluster = {
        server                     = "https://${google_container_cluster.this.endpoint}"
        certificate-authority-data = one(google_container_cluster.this.master_auth[*].cluster_ca_certificate)
      }
    }]
    users = [{
      name = var.name
      user = {
        exec = {
          apiVersion = "client.authentication.k8s.io/v1beta1"
          command    = "gke-gcloud-auth-plugin"
          args       = ["--use_application_default_credentials"]
        }
      }
    }]
  })
}

output "nfs_address" {
  description = "The NFS share, as host:/path."
  value       = "${google_filestore_instance.this.networks[0].ip_addresses[0]}:/${google_filestore_instance.this.file_shares[0].name}"
}
