terraform {
  required_version = ">= 1.9"

  required_providers {
    selectel = {
      source  = "selectel/selectel"
      version = "~> 8.3"
    }
    openstack = {
      source  = "terraform-provider-openstack/openstack"
      version = "~> 3.4"
    }
  }
}

# Both providers read the login from the OS_ variables of .envrc.example, which keeps it out of the plan and the state.
provider "selectel" {
  auth_region = var.region
}

provider "openstack" {
  tenant_id = var.project_id
  region    = var.region
}
