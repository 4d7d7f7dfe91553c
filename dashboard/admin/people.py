"""Users with their roles, their teams and their tokens."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.forms import AdminUserCreationForm, UserChangeForm
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from backfills import wording
from backfills.models import Team
from backfills.rights import dags_in
from dashboard import roles
from dashboard.admin.base import ReadOnlyAdmin
from dashboard.models import ApiToken
from dashboard.roles import Role

# The groups are the roles. Renaming one would lock its members out, and their permissions mean nothing.
admin.site.unregister([Group, User])


def _role_field() -> forms.TypedChoiceField:
    return forms.TypedChoiceField(
        choices=[(role.value, role.label) for role in (*roles.GROUPS, Role.SIGNED_IN)],
        coerce=lambda value: Role(int(value)),
        help_text=(
            "Over every DAG. A viewer reads. An operator also creates, controls and repairs. An admin also uses this "
            "site. For someone who is to have only what their teams give, choose none."
        ),
    )


class NewUserForm(AdminUserCreationForm):  # type: ignore[type-arg]
    role = _role_field()


class UserForm(UserChangeForm):  # type: ignore[type-arg]
    role = _role_field()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["role"] = roles.granted_role(self.instance).value


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin):  # type: ignore[type-arg]
    form, add_form = UserForm, NewUserForm
    list_display = ["username", "email", "access", "is_active", "last_login"]
    list_filter = ["groups", "is_active"]
    readonly_fields = ["last_login", "date_joined"]
    fieldsets = [(None, {"fields": ["username", "password", "email", "role", "is_active", *readonly_fields]})]
    add_fieldsets = ((None, {"fields": ("username", "email", "role", "usable_password", "password1", "password2")}),)

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return roles.users().order_by("username")

    @admin.display(description="Role")
    def access(self, user: User) -> str:
        return roles.granted_role(user).label

    def get_form(self, request: HttpRequest, obj: User | None = None, change: bool = False, **kwargs: Any) -> Any:
        form = super().get_form(request, obj, **kwargs)
        if obj != request.user:
            return form

        class OwnForm(form):  # type: ignore[misc, valid-type]
            """Admins cannot lock themselves out, so one always remains."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                for name in ("role", "is_active"):
                    self.fields[name].disabled = True
                    self.fields[name].help_text = "Only another admin can change this."

        return OwnForm

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return obj != request.user

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """What deleting these users would delete.

        What belongs to a user goes with the user, even where its own page is read-only.
        """
        listed, counts, _, protected = super().get_deleted_objects(objs, request)
        return listed, counts, {"your own user"} if request.user in objs else set(), protected

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        role = form.cleaned_data["role"]
        # A superuser would stay an admin in any group.
        obj.is_superuser &= role == Role.ADMIN
        obj.save()
        roles.set_role(obj, role)


class NamesField(forms.CharField):
    """A list of names, one to a line. A provider's group may have commas and spaces in its name."""

    def __init__(self, label: str, help_text: str) -> None:
        super().__init__(label=label, help_text=help_text, required=False, widget=forms.Textarea({"rows": 2}))

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, super().clean(value).splitlines()))))


class TeamForm(forms.ModelForm):  # type: ignore[type-arg]
    deployments = NamesField("Deployments", "One name to a line. Blank: every deployment.")
    dag_patterns = NamesField(
        "DAG patterns", "One to a line, such as sales_*. Any one pattern, tag or owner is enough."
    )
    dag_tags = NamesField("DAG tags", "One to a line.")
    dag_owners = NamesField("DAG owners", "One to a line. With no pattern, tag or owner, it has every DAG.")
    provider_groups = NamesField("Provider's groups", "One to a line. Their people join it at each single sign-on.")


@admin.register(Team)
class TeamAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    form = TeamForm
    fields = ["name", "role", *Team.LISTS, "members"]
    list_display = ["name", "role", "scope", "dags"]
    search_fields = ["name", "members__username"]

    @admin.display(description="scope")
    def scope(self, team: Team) -> str:
        return team.scope_text

    @admin.display(description="DAGs")
    def dags(self, team: Team) -> int:
        return dags_in([team.grant.area]).count()

    def save_model(self, request: HttpRequest, obj: Team, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if not self.dags(obj):
            messages.warning(request, f"{obj} has no DAG yet. Names must be whole, and letter case counts.")


@admin.register(ApiToken)
class ApiTokenAdmin(ReadOnlyAdmin):
    list_display = ["name", "user", "prefix", "limits_text", "created_at", "expires_at", "last_used_at", "revoked_at"]
    list_filter = [("revoked_at", admin.EmptyFieldListFilter)]
    list_select_related = ["user"]
    search_fields = ["name", "prefix", "user__username"]
    actions = ["revoke"]

    @admin.action(description="Revoke")
    def revoke(self, request: HttpRequest, tokens: QuerySet[ApiToken]) -> None:
        number = tokens.filter(revoked_at=None).update(revoked_at=timezone.now())
        messages.success(request, f"Revoked {wording.count(number, 'token')}.")
